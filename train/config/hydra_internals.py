"""Every name of Hydra's that Gymwire uses and that Hydra does not promise to keep.

Its public API can only search another folder after the primary one, and the user's must come first. It also keeps its
state in the process, where the user's own Hydra program may have put some.
"""

from pathlib import Path
from typing import ClassVar

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig


class _UserFiles(FileConfigSource):
    """The user's conf/."""

    primary: ClassVar[str]

    @staticmethod
    def scheme() -> str:
        return "userfile"

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path)
        # Hydra overlooks a `# @package` line that follows a byte order mark, as Windows editors write one.
        result.header = self._get_header_dict(
            Path(self.path, self._normalize_file_name(config_path)).read_text("utf-8-sig")
        )
        is_primary = self._normalize_file_name(config_path) == self._normalize_file_name(self.primary)
        if is_primary and isinstance(result.config, DictConfig) and "defaults" not in result.config:
            # An experiment can override only a group that is listed.
            result.config.defaults = ["_self_", {"algo": None}, {"env": None}, {"experiment": None}]
        return result


def config_loader(primary: str) -> ConfigLoaderImpl:
    """A loader of the current folder's conf/, and then of ours."""
    version.setbase("1.3")
    setup_globals()
    search_path = create_config_search_path("pkg://gymwire.conf")
    user_folder = Path("conf").resolve()
    if user_folder.is_dir():
        _UserFiles.primary = primary
        SourcesRegistry.instance().register(_UserFiles)
        search_path.prepend("user", f"userfile://{user_folder}")
    return ConfigLoaderImpl(search_path)
