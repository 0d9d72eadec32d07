"""The check that includes point one way can fail."""

import runpy

import pytest

from harness import ROOT

findings = runpy.run_path(str(ROOT / "scripts/lib/includes.py"))["findings"]
ORDERLY = {
    "apps/main.cc": "ckpt/save.h",
    "ckpt/ops/save.cc": "ckpt/io/a.h",
    "ckpt/io/a.h": "ckpt/io/b.h",
}


@pytest.mark.parametrize(
    ("added", "expected"),
    [
        ({"tests/a.cc": "apps/command_runner.h"}, []),
        (
            {"ckpt/ops/load.cc": "convert/formats/format.h"},
            ["ckpt/ may not include convert/formats/format.h"],
        ),
        ({"ckpt/io/b.h": "ckpt/ops/a.h"}, ["a cycle"]),
        ({"convert/formats/a/a.cc": "convert/formats/b/b.h"}, []),
        (
            {
                "convert/formats/a/a.cc": "convert/formats/b/b.h",
                "convert/formats/b/b.cc": "convert/formats/a/a.h",
            },
            ["a cycle"],
        ),
        ({"tools/a.cc": "ckpt/save.h"}, ["no place"]),
    ],
)
def test_findings(added, expected):
    sources = {path: f'#include "{header}"\n' for path, header in (ORDERLY | added).items()}
    for finding, phrase in zip(findings(sources), expected, strict=True):
        assert phrase in finding
