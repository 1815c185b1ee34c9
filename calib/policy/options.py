"""The keys that say what a checkpoint's files leave open about its weights."""

from pydantic import PositiveFloat, field_validator

from calib.contracts.model import PolicyOptions
from calib.files.checkpoint import Checkpoint


class WeightsOptions(PolicyOptions):
    locations = PolicyOptions.locations | {"adapter_base"}

    revision: str | None = None
    adapter_base: str | None = None
    """The checkpoint that an adapter is applied to, if not the one that it names."""
    lora_alpha: PositiveFloat | None = None
    """For LoRA that lies among the weights, with no `adapter_config.json` beside them."""
    ignore: list[str] | None = None
    """Tensors, modules or adapters' files that are known to take no part in the policy."""

    @field_validator("ignore", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    def open_checkpoint(self, location: str) -> Checkpoint:
        return Checkpoint(
            location,
            self.revision,
            adapter_base=self.adapter_base,
            lora_alpha=self.lora_alpha,
            ignore=self.ignore or (),
        )
