from calib.plugin import Decoder, Network, Segment, TensorIndex, Tensors, Use, llama_config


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

    def embed(self, inputs: Tensors) -> Tensors:
        pixels, side = inputs["pictures"].to(self.dtype) / 255, self.patch
        patches = pixels.unfold(2, side, side).unfold(3, side, side).flatten(4)
        state = inputs["state"].to(self.dtype)
        others = {Segment.IMAGE: self.patch_proj(patches), Segment.STATE: self.state_proj(state)}
        return {"inputs_embeds": self.assemble(inputs, others)}

    def step(self, context: Tensors) -> Tensors:
        actions = self.action_head(context["hidden"][:, -1])
        return {"actions": actions.unflatten(1, (self.chunk, -1))}
