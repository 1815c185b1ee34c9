from calib.contracts.checks import require_sound

__all__ = ["require_sound"]
