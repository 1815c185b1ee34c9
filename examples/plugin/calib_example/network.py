from collections.abc import Sequence

import numpy as np

from calib.contracts.language_model import Prediction
from calib.contracts.model import Inputs
from calib.contracts.sample import Sample, Segment
from calib.contracts.tensor_index import TensorIndex, Use
from calib.nn.decoder import Decoder, Rows, llama_config
from calib.nn.network import SIGNAL_ROWS, Embedded, Network, last_rows


class PatchworkNetwork(Network):
    def __init__(self, tensors: TensorIndex, config: dict, use: Use) -> None:
        super().__init__(tensors, use)
        self.patch, self.chunk = config["patch_size"], config["chunk"]
        if use != "replay":
            self.mount_linear("patch_proj", "patch_proj")
            self.mount_linear("state_proj", "state_proj")
        if use != "embed":
            decoder = Decoder("llama", llama_config(config["text_config"]))
            self.mount("language", tensors.language, decoder)
            self.mount_linear("action_head", "action_head")
        self.mount_table()

    def embed(self, batch: Sequence[Inputs]) -> list[Embedded]:
        embedded, side = [], self.patch
        for inputs in batch:
            pixels = self.on_device(np.stack(inputs.pictures)).to(self.dtype) / 255
            patches = pixels.unfold(1, side, side).unfold(2, side, side).flatten(3)
            state = self.on_device(inputs.sample["state"]).to(self.dtype)
            rows = {Segment.IMAGE: self.patch_proj(patches), Segment.STATE: self.state_proj(state)}
            embedded.append({"inputs_embeds": self.assemble(inputs.sample, rows)})
        return embedded

    def read_out(self, samples: Sequence[Sample], sequences: Sequence[Rows]) -> list[Prediction]:
        predictions = []
        for hidden in (sequence.hidden for sequence in sequences):
            readout, signal = last_rows(1, len(hidden)), last_rows(SIGNAL_ROWS, len(hidden) - 1)
            actions = self.action_head(hidden[-1:]).reshape(self.chunk, -1)
            predictions.append(Prediction(hidden, readout, signal, actions=actions))
        return predictions
