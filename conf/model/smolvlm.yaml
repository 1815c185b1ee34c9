# SmolVLM-256M, a small vision-language model that runs anywhere but is no policy.
defaults: [_self_, shared/weights@_here_]
plugin: smolvlm
checkpoint: HuggingFaceTB/SmolVLM-256M-Instruct # a folder, or a Hugging Face id
revision: null # a branch, tag or commit on the hub; null is the latest
num_steps: null # refused, since this family has no flow
absent_cameras: null # the cameras that the policy is to run without, such as [camera3]
