"""OpenVLA's Llama, and its two ways of giving actions: OFT's head, or tokens."""

from collections.abc import Sequence

import torch

from calib.base.errors import CalibError
from calib.base.runtime import Runtime
from calib.contracts.language_model import Prediction
from calib.contracts.sample import Sample
from calib.plugins.models.common.decoder import (
    SIGNAL_ROWS,
    Decoder,
    DecoderFiles,
    Pass,
    last_rows,
    llama_config,
)
from calib.plugins.models.common.flow import in_real_units
from calib.plugins.models.common.weights import layer_norm, linear
from calib.plugins.models.openvla import actions
from calib.plugins.models.openvla.files import OpenVLAFiles
from calib.plugins.models.openvla.modules import PickledModule

_ORIGINAL_CHUNK = (8, 7)  # For a bare .bin that came without its targets.
_EPS = 1e-5


class OpenVLADecoder(Decoder):
    def __init__(self, files: OpenVLAFiles, is_oft: bool, device: str) -> None:
        names = ("language_model.model.", "language_model.lm_head.weight", files.vocabulary.path)
        config = llama_config(files.config["text_config"])
        super().__init__("llama", config, DecoderFiles(files.checkpoint, *names), device)
        self._is_oft, self._head = is_oft, None
        if is_oft and files.action_head:
            self._head = PickledModule(files.checkpoint, files.action_head, Runtime(device))
            if any("noise_predictor" in name for name in self._head.tensors):
                raise CalibError(f"{files.action_head} is a diffusion head. Use an L1 checkpoint.")

    def read_out(self, passes: Sequence[Pass]) -> list[Prediction]:
        return [self._predict(one.hidden, one.sample) for one in passes]

    def _predict(self, hidden: torch.Tensor, sample: Sample) -> Prediction:
        chunk, width = sample["actions"].shape if "actions" in sample else _ORIGINAL_CHUNK
        # Each action is read from the row before its own, and the last row is EOS.
        rows = last_rows(chunk * width, len(hidden) - 2)
        logits = None
        if self._head:
            normalized = self._regress(self._head, hidden[list(rows)].reshape(chunk, -1))
        else:
            (logits,) = self.logits([hidden[list(rows)]])
            ids = logits.argmax(dim=1).cpu().numpy()
            normalized = torch.from_numpy(actions.decode(ids)).reshape(chunk, width)
        # Real action tokens differ between frames, so only the rows before them isolate the image.
        signal = rows if self._is_oft else last_rows(SIGNAL_ROWS, rows.start + 1)
        return Prediction(hidden, rows, signal, logits, in_real_units(normalized, sample))

    @staticmethod
    def _regress(head: PickledModule, x: torch.Tensor) -> torch.Tensor:
        if x.shape[1] != len(head("model.layer_norm1.weight")):
            raise CalibError("The action head is for another action width. Use the set's own head.")
        x = linear(head, "model.fc1")(layer_norm(head, "model.layer_norm1", _EPS)(x)).relu()
        for block in ("model.mlp_resnet_blocks.0.ffn", "model.mlp_resnet_blocks.1.ffn"):
            x = x + linear(head, f"{block}.1")(layer_norm(head, f"{block}.0", _EPS)(x)).relu()
        return linear(head, "model.fc2")(layer_norm(head, "model.layer_norm2", _EPS)(x))
