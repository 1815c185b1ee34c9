"""All that a plugin imports from calib.

`plugin.pyi` lists the names. Each is imported at its first use, so that a dataset's or a sampler's
plugin does not load torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("calib", __file__)
