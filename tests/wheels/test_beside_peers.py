"""Tests an installed wheel in one process with h5py's HDF5 and torch's libstdc++."""

import sysconfig

import pytest

from jobs import script
from test_install import BESIDE_PEERS


@pytest.mark.parametrize("order", ["shardkeep, h5py, torch", "torch, h5py, shardkeep"])
def test_any_order_of_imports_works(order, tmp_path):
    script(BESIDE_PEERS.format(packages=sysconfig.get_path("purelib"), order=order), cwd=tmp_path)
