"""Builds files in torch.save's form opcode by opcode, so that they can hold anything."""

import pickle
import struct
import zipfile
from pathlib import Path


def plain(value):
    """Returns the opcodes that push `value`, without a pickle's start and end."""
    return pickle.dumps(value, 2)[2:-1]


def name(dotted):
    module, _, attribute = dotted.rpartition(".")
    return f"c{module}\n{attribute}\n".encode()


def group(*items):
    return b"(" + b"".join(items) + b"t"


def call(function, *arguments):
    return name(function) + group(*arguments) + b"R"


def mapping(**entries):
    return b"}(" + b"".join(plain(key) + value for key, value in entries.items()) + b"u"


def storage(key="0", count=6, kind="Float"):
    fields = [plain("storage"), name(f"torch.{kind}Storage"), plain(key), plain("cpu")]
    return group(*fields, plain(count)) + b"Q"


def view(shape=(2, 3), strides=(3, 1), offset=0, **of_storage):
    geometry = [plain(offset), plain(tuple(shape)), plain(tuple(strides))]
    hooks = call("collections.OrderedDict")
    rebuild = "torch._utils._rebuild_tensor_v2"
    return call(rebuild, storage(**of_storage), *geometry, plain(False), hooks)


SIX_FLOATS = struct.pack("<6f", *range(6))


def write_torch(path, opcodes, storages=(SIX_FLOATS,), compression=zipfile.ZIP_STORED, **entries):
    entries |= {"data.pkl": b"\x80\x02" + opcodes + b".", "version": b"3\n"}
    entries |= {f"data/{key}": data for key, data in enumerate(storages)}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for entry, data in entries.items():
            archive.writestr(f"archive/{entry}", data)
    return Path(path)


def data_offset(path, entry):
    """Returns the offset of the bytes of the zip entry whose name ends in `entry`."""
    with zipfile.ZipFile(path) as archive:
        (info,) = (each for each in archive.infolist() if each.filename.endswith(entry))
    lengths = struct.unpack_from("<HH", Path(path).read_bytes(), info.header_offset + 26)
    return info.header_offset + 30 + sum(lengths)
