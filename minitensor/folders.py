"""Where minitensor keeps files between runs."""

from pathlib import Path

from minitensor.config import MINITENSOR_CACHE


def cache_folder(name: str) -> Path:
    """The folder `name` in the user's cache. It may not exist yet."""
    if MINITENSOR_CACHE.value:
        return Path(MINITENSOR_CACHE.value).expanduser() / name
    import platformdirs

    return platformdirs.user_cache_path("minitensor") / name
