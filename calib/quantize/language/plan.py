"""What the route will make, and where. Whatever can be refused at once is refused here."""

import re
from pathlib import Path

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.base.runtime import Runtime
from calib.base.version import __version__
from calib.contracts.model import Model
from calib.files.code import fingerprint_code
from calib.files.descriptions import recorded_adapter_base
from calib.files.fingerprints import checksum, fingerprint
from calib.files.publishing import output_folder
from calib.policy.language_model import LanguageModel
from calib.policy.model import PolicyModel
from calib.policy.recognition import open_model
from calib.quantize.inputs import open_intact, recorded_model, unseen_frames
from calib.quantize.language.export import require_exportable
from calib.quantize.language.gguf_file import open_given_gguf
from calib.quantize.language.llama_cpp import LlamaQuantize
from calib.quantize.settings import BY_LLAMA_QUANTIZE, EXPORT, QuantizeSettings
from calib.sets.calibration_set import CalibrationSet
from calib.sets.compare import differences
from calib.sets.metadata import ModelRecord


class LanguagePlan:
    def __init__(self, settings: QuantizeSettings, runtime: Runtime, in_sweep: bool) -> None:
        self.settings, self.program = settings, None
        device, self.dtype = runtime.device, runtime.dtype
        if settings.set is None:
            raise CalibError("Name the calibration set: calib quantize set=SET.")
        if settings.type is not None and settings.type != EXPORT:
            self.program = LlamaQuantize(settings.llama_cpp)
            self.program.require_preset(settings.type, settings.uses_imatrix)
        self.samples = samples = open_intact(settings.set, settings.attention)
        samples.require_replayable()
        self.holdout = _open_holdout(settings.holdout, samples) if settings.holdout else None
        self.unseen = unseen_frames(samples, self.holdout) if self.holdout else ()
        self.model, model_hash = open_language_model(
            samples, settings.checkpoint, settings.base, device
        )

        # The unquantized file, the importance matrix and llama-quantize's own file are each cached
        # under a hash of all that goes into them.
        self.source, source_hash = self._cached("export", model_hash), model_hash
        if settings.type and settings.gguf:
            self.source = open_given_gguf(settings.gguf, self.model).path
            source_hash = checksum(self.source)
        elif settings.type:
            require_exportable(self.model)
        set_hash, self.imatrix = samples.fingerprint(), None
        if settings.uses_imatrix:
            self.imatrix = self._cached("imatrix", model_hash, set_hash, samples.name, device)
        stock_key = [source_hash, self.imatrix and self.imatrix.name, settings.type]
        stock_key.append(self.program.fingerprint if self.program else None)
        self.stock = self._cached("stock", *stock_key)
        self.rounder = settings.rounder
        how = self.rounder.identity, settings.feed, settings.damping
        is_compensated = self.program and self.rounder.name not in BY_LLAMA_QUANTIZE
        dtypes = [self.dtype] if is_compensated else []
        self.hash = fingerprint(stock_key, set_hash, *how, *dtypes)

        words = [self.rounder.name, settings.type] if self.program else []
        self.name = settings.name or "_".join(map(str, [samples.name, *words]))
        key = fingerprint(self.hash, settings.holdout)
        self.folder = output_folder(settings.output_dir, in_sweep, self.name, key)

    @property
    def activation_bytes(self) -> int:
        """The set's hidden states between two layers, in float32. No KV cache is kept here."""
        tokens = int(self.samples.frames["seq_len"].to_numpy().sum())
        return 4 * tokens * int(self.model.config.hidden_size)

    def gguf_bytes(self, preset: str) -> float:
        """A lower bound: the matrices and one token table, at the bits in the preset's name."""
        config = self.model.config
        heads = 2 * (config.num_attention_heads + config.num_key_value_heads)
        layer_rows = heads * self.model.head_size + 3 * config.intermediate_size
        weights = (config.num_hidden_layers * layer_rows + config.vocab_size) * config.hidden_size
        bits = re.search(r"\d+", preset)
        return float(weights * (int(bits[0]) if bits else 16) / 8)

    def _cached(self, step: str, *key: object) -> Path:
        name = f"{step}-{fingerprint(key)[:16]}"
        return self.settings.cache / name / f"{name}.gguf"


def _open_holdout(location: str, samples: CalibrationSet) -> CalibrationSet:
    holdout = open_intact(location, samples.attention)
    holdout.require_replayable()
    if found := differences(samples, holdout):
        raise CalibError(
            f"The holdout was not made like the set ({'; '.join(found)}). "
            "Make both with one command, changing only sampler.part."
        )
    if not (samples.provenance.get("datasets") and holdout.provenance.get("datasets")):
        warn("These sets do not record their episodes, so the holdout may overlap with the set.")
    return holdout


def open_language_model(
    samples: CalibrationSet, checkpoint: str | None, base: str | None, device: str
) -> tuple[LanguageModel, str]:
    """The set's language model, and a hash of its weights, options and code. `checkpoint` and
    `base` replace the locations that the set records."""
    made = samples.record.provenance.model
    model = _recorded_model(made, checkpoint, base) if made else _given_model(samples, checkpoint)
    if not isinstance(model, PolicyModel):
        raise CalibError("This model has no language model, so there is nothing to quantize.")
    language_model = model.language_model(device)
    if language_model.config.hidden_size != samples.record.hidden_dim:
        raise CalibError(
            f"The set's embeddings have width {samples.record.hidden_dim}, and the checkpoint's "
            f"have {language_model.config.hidden_size}. Give the set's own as checkpoint=PATH."
        )
    described = [files.describe() for files in (model.checkpoint, model.base) if files]
    how = [__version__, fingerprint_code(type(model)), model.options.identity()]
    return language_model, fingerprint(how, [(f["fingerprint"], f["commit"]) for f in described])


def _recorded_model(made: ModelRecord, checkpoint: str | None, base: str | None) -> Model:
    config = recorded_model(made)
    if made.checkpoint:
        if checkpoint not in (None, made.checkpoint.location):
            config |= {"checkpoint": checkpoint, "revision": None}
        if "adapter_base" in config and (found := recorded_adapter_base(made.checkpoint.as_dict())):
            config["adapter_base"] = found
    if made.base:
        config["base"] = base or "@".join(filter(None, [made.base.location, made.base.commit]))
    try:
        model: Model = registry.build("model", config)
    except CalibError as error:
        hint = "If the set's checkpoint has moved, give it to calib quantize as checkpoint=PATH."
        raise CalibError(f"{error}\n{hint}") from None
    for files, recorded in ((model.checkpoint, made.checkpoint), (model.base, made.base)):
        if files and recorded:
            files.require_same(recorded.as_dict())
    return model


def _given_model(samples: CalibrationSet, checkpoint: str | None) -> Model:
    """A bare `.bin` has the layout of the original script, unless its attention is causal."""
    if checkpoint is None:
        raise CalibError(
            f"{samples.name} does not record its checkpoint. Give it as checkpoint=PATH."
        )
    warn(f"{samples.name} has no fingerprints, so it cannot be checked against the checkpoint.")
    layout = "autoregressive" if samples.attention == "causal" else "oft"
    return open_model({"plugin": "auto", "checkpoint": checkpoint, "layout": layout})
