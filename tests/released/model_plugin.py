"""A model plugin as the guide of release 1.0.0 describes one. Never change it."""

import numpy as np
from calib.checkpoint import Checkpoint
from calib.notices import warn
from calib.plugins.models.common.decoder import Decoder, DecoderFiles, last_rows, llama_config
from calib.plugins.models.common.needs import any_cameras
from PIL import Image

from calib.contracts.language_model import Prediction
from calib.contracts.model import Feed, Model, ModelOptions
from calib.contracts.sample import Segment, runs, token_rows


class Patches(Model):
    """Gives a SmolVLM checkpoint's Llama a few rows of raw pixels."""

    options: ModelOptions

    def __init__(self, options):
        super().__init__(options)
        self.checkpoint = Checkpoint(options.checkpoint, options.revision)
        self.text = self.checkpoint.json("config.json")["text_config"]

    @property
    def width(self):
        return self.text["hidden_size"]

    def feed(self, dataset):
        warn("These rows are raw pixels.")
        return PatchesFeed(dataset, any_cameras(dataset, most=1))

    def embedder(self, runtime):
        def rows(inputs):
            return inputs.pictures[0].reshape(-1, self.width) / np.float32(255)

        return lambda batch: [{"inputs_embeds": rows(inputs)} for inputs in batch]

    def language_model(self, device="cpu"):
        names = ("model.text_model.", "lm_head.weight", self.checkpoint.path("tokenizer.json"))
        files = DecoderFiles(self.checkpoint, *names)
        return PatchesDecoder("llama", llama_config(self.text), files, device)


class PatchesFeed(Feed):
    def prepare(self, moment):
        return token_rows(np.array([]), runs((Segment.IMAGE, 12)), "causal")

    def picture(self, frame):
        return np.asarray(Image.fromarray(frame).resize((16, 16)))


class PatchesDecoder(Decoder):
    keeps_cache = True

    def read_out(self, passes):
        assert all(one.cache.layers[1][0].shape == (1, 2, 12, 16) for one in passes)
        assert self.weights("model.text_model.norm.weight").shape == (64,)
        logits = self.logits([one.hidden[-1:] for one in passes])
        return [
            Prediction(one.hidden, last_rows(1, 12), last_rows(2, 12), own)
            for one, own in zip(passes, logits, strict=True)
        ]
