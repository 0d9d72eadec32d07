"""Each rule of the check of boundaries can fail, and lets honest code pass."""

import runpy

import pytest

from harness import ROOT

findings = runpy.run_path(str(ROOT / "scripts/lib/boundaries.py"))["findings"]
COMMAND = {"apps/convert.cc": '{"--exclude", "GLOB", "Leave out what --include kept"}'}


@pytest.mark.parametrize(
    ("path", "line", "phrase"),
    [
        ("convert/ops/a.cc", "if (format == Format::kHf) return;", "names a format"),
        ("train/a.cc", 'if (source.contents().format != "hf") return;', "names a format"),
        ("convert/ops/a.cc", "if (contents.format == kNativeFormat) return;", "names a format"),
        ("convert/ops/a.cc", 'contents.format.starts_with("deepspeed")', "names a format"),
        ("apps/a.cc", 'FormatName(format) == "hf"', "names a format"),
        ("apps/a.cc", 'ParseFormat("hf")', "names a format"),
        ("apps/a.cc", '#include "convert/formats/hf/hf_export.h"', "names a format"),
        ("python/shardkeep/a.py", 'source.format in ("dcp", "torch")', "names a format"),
        ("train/a.cc", 'std::string_view(error.what()).find(" --")', "reads a message"),
        ("python/shardkeep/a.py", 'if "not requested" in str(error):', "reads a message"),
        ("python/shardkeep/a.py", '"starts" not in record.getMessage()', "reads a message"),
        ("python/shardkeep/a.py", "_FLAG.sub(keyword, str(error))", "reads a message"),
        ("convert/formats/hf/a.cc", '"Leave it out with --exclude.",', "flag --exclude"),
        ("convert/formats/hf/a.cc", "return Format::kHf;", None),
        ("convert/ops/a.cc", '#include "convert/formats/table.h"', None),
        ("convert/ops/a.cc", "// Format::kHf stands for --exclude.", None),
        ("ckpt/a/a.cc", '"Give torchrun --master-addr."; --exclude;', None),
        ("tests/a.cc", "Format::kHf", None),
    ],
)
def test_findings(path, line, phrase):
    found = list(findings(COMMAND | {path: line}))
    assert len(found) == (phrase is not None)
    assert all(phrase in finding for finding in found)


def test_root_of_a_library_stays_small():
    assert not list(findings({f"ckpt/{i}.h": "" for i in range(19)}))
    (finding,) = findings({f"ckpt/{i}.h": "" for i in range(20)})
    assert "over 20 files" in finding
