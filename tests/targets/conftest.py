from tests.policy.conftest import family, tiny

__all__ = ["family", "tiny"]
