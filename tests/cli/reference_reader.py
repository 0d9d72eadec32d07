"""Reads the native format by following docs/format.md, and shares no code with the engine.

It checks everything that the page promises, and favours plainness over speed.
"""

import itertools
import math
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

# The dtypes are listed in the order of their codes.
DTYPE_BITS = {
    "BOOL": 8, "U8": 8, "I8": 8, "U16": 16, "I16": 16, "U32": 32, "I32": 32, "U64": 64, "I64": 64,
    "F16": 16, "BF16": 16, "F32": 32, "F64": 64, "C64": 64, "F8_E4M3": 8, "F8_E5M2": 8,
    "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "F8_E8M0": 8, "F6_E2M3": 6, "F6_E3M2": 6, "F4": 4,
}  # fmt: skip
FOOTER_BYTES = 24
PIECE, OBJECT = 0, 1


class FormatError(Exception):
    pass


def check(condition, what):
    if not condition:
        raise FormatError(what)


def _crc_of_byte(crc):
    for _ in range(8):
        crc = (crc >> 1) ^ (0xC96C5795D7870F42 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def crc64(data):
    crc = ones = 2**64 - 1
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 255] ^ (crc >> 8)
    return crc ^ ones


class Box(NamedTuple):
    offset: tuple
    shape: tuple


@dataclass
class Tagged:
    tag: str
    value: object


@dataclass
class StoredTensor:
    name: str
    dtype: str
    shape: tuple
    attributes: dict
    digest: int
    alias_of: int
    cut: int
    owners: int
    data: bytes = b""
    pieces: list = field(default_factory=list)  # Each piece is (Box, file number).


@dataclass
class Shard:
    path: Path
    data: bytes
    index_offset: int
    entries: dict  # It maps (kind, place, first element) to (offset, size).


@dataclass
class Checkpoint:
    shards: list
    tensors: dict
    objects: dict
    metadata: dict
    copies: tuple | None


class Decoder:
    def __init__(self, data):
        self.data = data
        self.at = 0

    def take(self, size):
        check(self.at + size <= len(self.data), "a field runs past the end")
        self.at += size
        return self.data[self.at - size : self.at]

    def u8(self):
        return self.take(1)[0]

    def u64(self):
        return struct.unpack("<Q", self.take(8))[0]

    def i64(self):
        return struct.unpack("<q", self.take(8))[0]

    def string(self):
        return self.take(self.u64())

    def text(self):
        return self.string().decode()

    def list(self, item):
        return [item() for _ in range(self.u64())]

    def dims(self):
        return tuple(self.list(self.i64))

    def map(self):
        pairs = self.list(lambda: (self.text(), self.text()))
        check_ascending([key.encode() for key, _ in pairs], "keys")
        return dict(pairs)

    def runs(self):
        runs = self.list(lambda: (self.i64(), self.i64(), self.i64()))
        return [start + step * i for start, step, count in runs for i in range(count)]

    def cut(self):
        """Returns the cells, each as a list of boxes."""
        kind = self.u8()
        check(kind in (0, 1), "unknown kind of cut")
        if kind == 0:
            return grid_cells(self.list(self.runs))
        regions = self.list(lambda: (Box(self.dims(), self.dims()), self.runs()))
        return [
            range_pieces(box, begin, end)
            for box, bounds in regions
            for begin, end in itertools.pairwise(bounds)
        ]

    def tensor(self):
        name, dtype, shape = self.text(), [*DTYPE_BITS][self.u8()], self.dims()
        return StoredTensor(
            name, dtype, shape, self.map(), self.u64(), self.i64(), self.u64(), self.u64()
        )

    def object(self):
        return self.text(), self.u8(), self.i64(), self.u64(), self.i64(), self.string()

    def entry(self):
        key = self.u8(), self.u64(), self.i64()
        return key, self.i64(), self.i64(), self.i64(), self.list(self.u64)

    def value(self):
        return [
            lambda: None,
            lambda: bool(self.u8()),
            self.i64,
            lambda: struct.unpack("<d", self.take(8))[0],
            self.text,
            self.string,
            lambda: self.list(self.value),
            lambda: tuple(self.list(self.value)),
            lambda: dict(self.list(lambda: (self.value(), self.value()))),
            lambda: Tagged(self.text(), self.value()),
        ][self.u8()]()

    def finish(self):
        check(self.at == len(self.data), "bytes are left over")


def open_archive(data):
    decoder = Decoder(data)
    check(decoder.u8() == 1, "an archive starts with 01")
    return decoder


def check_ascending(keys, what):
    check(all(a < b for a, b in itertools.pairwise(keys)), f"{what} are out of order")


def strides_of(shape):
    return [math.prod(shape[d + 1 :]) for d in range(len(shape))]


def element_index(position, shape):
    return sum(at * stride for at, stride in zip(position, strides_of(shape), strict=True))


def grid_cells(bounds):
    return [
        [Box(tuple(begin for begin, _ in sides), tuple(end - begin for begin, end in sides))]
        for sides in itertools.product(*map(itertools.pairwise, bounds))
    ]


def range_pieces(box, begin, end):
    strides = strides_of(box.shape)
    pieces = []
    while begin < end:
        d = next(d for d, s in enumerate(strides) if begin % s == 0 and s <= end - begin)
        start = [begin // s % extent for s, extent in zip(strides, box.shape, strict=True)]
        extent = min((end - begin) // strides[d], box.shape[d] - start[d])
        offset = tuple(a + b for a, b in zip(box.offset, start, strict=True))
        pieces.append(Box(offset, (1,) * d + (extent,) + box.shape[d + 1 :]))
        begin += extent * strides[d]
    return pieces


def stretches(box, shape):
    """Yields the first element and the length of each contiguous stretch of a box."""
    last_cut = max((d for d in range(len(shape)) if box.shape[d] != shape[d]), default=0)
    outer = [range(box.offset[d], box.offset[d] + box.shape[d]) for d in range(last_cut)]
    for position in itertools.product(*outer):
        first = element_index(position + box.offset[last_cut:], shape)
        yield first, math.prod(box.shape[last_cut:])


def manifest_body(data):
    check(data[:8] == b"\x89SHKEEP\n", "no manifest")
    check(data[-8:] == struct.pack("<Q", crc64(data[:-8])), "the manifest's CRC")
    version, features, length = struct.unpack("<IIQ", data[8:24])
    check((version, length) == (1, len(data) - 32) and features <= 1, "the manifest's envelope")
    return data[24:-8], features


def read_copies(data):
    """Returns the number of ranks, the holders of the tensors and objects, and the layouts."""
    table = open_archive(data)

    def holders():
        return table.list(table.runs)

    def boxes():
        return dict(table.list(lambda: (Box(table.dims(), table.dims()), holders())))

    ranks = table.i64()
    tensors = dict(table.list(lambda: (table.text(), boxes())))
    objects = dict(table.list(lambda: (table.text(), holders())))
    layouts = table.list(table.u64)
    table.finish()
    return ranks, tensors, objects, layouts


def layout_term(rank, box):
    def mix(value):
        for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
            value %= 2**64
            value = (value ^ value >> shift) * factor % 2**64
        return value ^ value >> 31

    term = mix(rank + 1)
    for number in (*box.offset, *box.shape):
        term = mix(term + number + 1)
    return term


def read_shard(directory, save_id, number, size, index_size, index_crc):
    path = directory / f"shard-{save_id:016x}-{number:05}.h5"
    data = path.read_bytes()
    check(len(data) == size, "the shard's size")
    check(
        data[-FOOTER_BYTES:] == struct.pack("<QQ8s", index_size, index_crc, b"SHKINDEX"), "footer"
    )
    index_offset = size - FOOTER_BYTES - index_size
    check(crc64(data[index_offset:-FOOTER_BYTES]) == index_crc, "the index's CRC")
    index = open_archive(data[index_offset:-FOOTER_BYTES])
    check((index.u64(), index.i64()) == (save_id, number), "the shard's identity")
    rest_crc = index.u64()
    entries = index.list(index.entry)
    index.finish()
    check_ascending([entry[0] for entry in entries], "entries")

    rest = bytearray(data[:index_offset])
    for _, offset, length, block, crcs in entries:
        check(block in (4096, 8192, 16384, 32768, 65536), "block size")
        stored = data[offset : offset + length]
        check([crc64(stored[at : at + block]) for at in range(0, length, block)] == crcs, "blocks")
        rest[offset : offset + length] = bytes(length)
    check(crc64(rest) == rest_crc, "the CRC of what is not payload")
    return Shard(path, data, index_offset, {entry[0]: entry[1:3] for entry in entries})


def entry_bytes(shard, key):
    offset, size = shard.entries[key]
    return shard.data[offset : offset + size]


def assemble(tensor, place, shards):
    def in_bytes(elements):
        check(elements * DTYPE_BITS[tensor.dtype] % 8 == 0, "a stretch ends inside a byte")
        return elements * DTYPE_BITS[tensor.dtype] // 8

    parts = []
    for box, file in tensor.pieces:
        check(0 not in box.shape, "an empty piece")
        key = (PIECE, place, element_index(box.offset, tensor.shape))
        piece = Decoder(entry_bytes(shards[file], key))
        for first, length in stretches(box, tensor.shape):
            parts.append((in_bytes(first), piece.take(in_bytes(length))))
        piece.finish()
    whole = bytearray()
    for offset, part in sorted(parts):
        check(offset == len(whole), "a gap or an overlap")
        whole += part
    check(len(whole) == in_bytes(math.prod(tensor.shape)), "a gap at the end")
    check(crc64(whole) == tensor.digest, "the digest")
    return bytes(whole)


def read_object(record, place, shards):
    _, is_bytes, size, crc, file, stored = record
    if file != -1:
        check(stored == b"", "an object is stored twice")
        stored = entry_bytes(shards[file], (OBJECT, place, 0))
    check((len(stored), crc64(stored)) == (size, crc), "an object's size and CRC")
    if is_bytes:
        return stored
    decoder = open_archive(stored)
    value = decoder.value()
    decoder.finish()
    return value


def read(directory):
    directory = Path(directory)
    archive, features = manifest_body((directory / "manifest").read_bytes())
    body = open_archive(archive)
    save_id = body.u64()
    files = body.list(lambda: (body.i64(), body.i64(), body.u64()))
    cuts, owners = body.list(body.cut), body.list(body.runs)
    tensors, objects = body.list(body.tensor), body.list(body.object)
    metadata, extensions = body.map(), dict(body.list(lambda: (body.text(), body.string())))
    check(("copies" in extensions) == (features == 1), "the feature bit of copies")
    body.finish()
    check_ascending([tensor.name.encode() for tensor in tensors], "tensors")
    check_ascending([record[0].encode() for record in objects], "objects")

    shards = [read_shard(directory, save_id, n, *file) for n, file in enumerate(files)]
    for place, tensor in enumerate(tensors):
        if tensor.alias_of != -1:
            place = tensor.alias_of
            check(tensors[place].alias_of == -1, "an alias of an alias")
        cells = zip(cuts[tensor.cut], owners[tensor.owners], strict=True)
        tensor.pieces = [(box, file) for cell, file in cells for box in cell]
        tensor.data = assemble(tensor, place, shards)
    return Checkpoint(
        shards,
        {tensor.name: tensor for tensor in tensors},
        {record[0]: read_object(record, place, shards) for place, record in enumerate(objects)},
        metadata,
        read_copies(extensions["copies"]) if features else None,
    )
