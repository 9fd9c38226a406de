import shutil

import pytest


@pytest.fixture
def copy_of(tmp_path):
    """Copies a folder that a slow writer made once, for one test to damage."""
    return lambda folder: shutil.copytree(folder, tmp_path / folder.name, symlinks=True)
