from calib.contracts.opening import build_dataset, open_reader

__all__ = ["build_dataset", "open_reader"]
