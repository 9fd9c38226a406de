"""Weights in numbered shards, with an index that maps each tensor to its file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice

from errdiag._checks.checkpoint.contents import read_files
from errdiag._checks.checkpoint.faults import Damage
from errdiag._checks.checkpoint.formats import HUB_SUFFIX
from errdiag._checks.checkpoint.formats.interface import Foreign
from errdiag._checks.checkpoint.inspection import Inspection
from errdiag._checks.checkpoint.storage.entries import BLOCK, Entry
from errdiag._checks.checkpoint.storage.json_files import read_object
from errdiag._checks.checkpoint.tensors import BITS, Tensor, is_count
from errdiag._core.failure import Json
from errdiag._core.text import counted

INDEX = rf"(.+?)\.{HUB_SUFFIX}(\.\w+)?\.index(\.\w+)?\.json"
_SHARD = re.compile(r"(.+)-(\d{1,9})-of-(\d{1,9})(\..+)")
_NEEDS_INDEX = r"((diffusion_)?(pytorch_|flax_)?|adapter_)model(\.\w+)?"
_MOST_NAMED = 10_000

Series = tuple[str, str, str]  # what the names of one save's shards have in common


def check_sharded(folder: Entry, inspection: Inspection, extension: str) -> dict[str, list[Tensor]]:
    """The tensors of each sharded model, by the name of its index."""
    models = {}
    described = set()  # the single files that an index stands for
    for index in inspection.unclaimed(folder, INDEX):
        match = re.fullmatch(INDEX, index.name)
        if match and match[2] == extension:
            single = f"{match[1]}{match[3] or match[4] or ''}.{extension}"
            described.add(single)
            if tensors := _check_index(folder, inspection, index, folder.children.get(single)):
                models[index.name] = tensors
    for series, shards in _series(inspection.unclaimed(folder, rf".+\.{extension}")).items():
        single = series[0] + series[2]
        is_stale = any(name.startswith(f"{single}.index") for name in models)
        if is_stale or (single not in described and single in folder.children):
            inspection.claim(shards)
            text = f"is one of {counted(len(shards), 'shard')} that the loader will not open"
            inspection.fail("leftover", shards[0].path, text)
            continue
        if single not in described and re.fullmatch(_NEEDS_INDEX, series[0]):
            why = "; it is written after the shards, and the loader cannot find them without it"
            inspection.require(folder, f"{single}.index.json", why, "missing-metadata")
        for name in _gaps(series, [shard.name for shard in shards]):
            inspection.require(folder, name, " from the numbered shards")
        read = read_files(inspection, shards)
        models[shards[0].name] = [tensor for _, contents in read for tensor in contents.tensors]
    return models


def _check_index(
    folder: Entry, inspection: Inspection, index: Entry, single: Entry | None
) -> list[Tensor]:
    stem, extension = index.name.split(".")[0], index.name.partition(".index")[0].split(".")[-1]
    inspection.claim([index])
    if single and not inspection.unclaimed(folder, rf"{re.escape(stem)}.*-of-.*\.{extension}"):
        inspection.fail("leftover", index.path, f"has no shards; the loader takes {single.name}")
        return []
    data = inspection.json(index, _read_index)
    if data is None:
        return []
    listed = sorted(set(data["weight_map"].values()))
    present = [file for name in listed if (file := folder.find(name))]
    if single and single.name not in listed:
        if _is_shadowed(inspection, index, single, present, is_whole=len(present) == len(listed)):
            return []
    elif not present and _is_spare(folder, index):
        return []
    if not isinstance(data.get("metadata"), dict):
        hint = 'Add "metadata": {} to it.'
        text = 'has no "metadata" object, and from_pretrained raises KeyError'
        inspection.fail("bad-metadata", index.path, text, hint=hint)
    shards = [inspection.require(folder, name, f"; {index.name} lists it") for name in listed]
    names = {file.path: name for name, file in zip(listed, shards, strict=True) if file}
    read = read_files(inspection, filter(None, shards))
    held = {names[file.path]: contents.tensors for file, contents in read}
    tensors = list({tensor.name: tensor for found in held.values() for tensor in found}.values())
    faults_before = len(inspection.faults)
    _check_map(folder, inspection, index, data["weight_map"], held)
    _check_unlisted(folder, inspection, index, listed, {tensor.name for tensor in tensors})
    if len(held) == len(listed) and len(inspection.faults) == faults_before:
        _check_total(folder, inspection, index, data, tensors)
    return tensors


def _read_index(file: Entry) -> Json:
    data = read_object(file)
    files = data.get("weight_map")
    if not isinstance(files, dict) or not files or set(map(type, files.values())) != {str}:
        raise Damage("bad-metadata", 'has no "weight_map" from tensors to files')
    return data


def _is_spare(folder: Entry, index: Entry) -> bool:
    """Whether `index` is of a variant that was not downloaded: `*.json` brings them all."""
    is_usual = re.fullmatch(r"\w+\.safetensors\.index\.json", index.name) is not None
    return not is_usual and any(name.endswith(".safetensors") for name in folder.children)


def _is_shadowed(
    inspection: Inspection, index: Entry, single: Entry, shards: list[Entry], *, is_whole: bool
) -> bool:
    """Reports that the loader takes `single`. Returns whether the shards are of no account."""
    if is_whole and not (inspection.config.deep and _are_equal(single, shards)):
        text = f"is loaded in place of the {counted(len(shards), 'shard')} that {index.name} lists"
        text += ", and differs from them" if inspection.config.deep else " (--deep compares them)"
        inspection.fail("stale-weights", single.path, text)
        return False
    inspection.claim(shards)
    inspection.fail("leftover", index.path, f"is not used; the loader takes {single.name}")
    return True


def _are_equal(single: Entry, shards: list[Entry]) -> bool:
    from errdiag._checks.checkpoint.formats.safetensors import read_header

    try:
        ours = {span.tensor[1:]: span for span in read_header(single)[0]}
        theirs = {span.tensor[1:]: (f, span) for f in shards for span in read_header(f)[0]}
    except (Damage, Foreign):
        return False
    return ours.keys() == theirs.keys() and all(
        single.read(ours[key].offset + at, min(BLOCK, span.length - at))
        == file.read(span.offset + at, min(BLOCK, span.length - at))
        for key, (file, span) in theirs.items()
        for at in range(0, span.length, BLOCK)
    )


def _check_map(
    folder: Entry,
    inspection: Inspection,
    index: Entry,
    weight_map: dict[str, str],
    held: dict[str, list[Tensor]],
) -> None:
    """Reports tensors that no shard has. One in another shard than the map says still loads."""
    places = {(tensor.name, file) for file, tensors in held.items() for tensor in tensors}
    names = {name for name, _ in places}
    for name, file in weight_map.items():
        if file in held and name not in names and not _is_tied_head(folder, name):
            text = f"lacks {name}, which {index.name} places there and no other shard has"
            hint = "The loader initialises it at random, and only logs that. Copy the shard again."
            inspection.fail("missing-tensor", folder.below(file), text, name, hint=hint)
    if stray := sorted((name, file) for name, file in places if weight_map.get(name) != file):
        name, file = stray[0]
        text = f"does not give the right file for {counted(len(stray), 'tensor')}"
        inspection.fail("leftover", index.path, f"{text}, such as {name} in {file}", name)


def _is_tied_head(folder: Entry, name: str) -> bool:
    config = folder.find("config.json")
    if name != "lm_head.weight" or config is None or config.kind != "file":
        return False
    return re.search(rb'"tie_word_embeddings":\s*true', config.read(0, BLOCK)) is not None


def _check_unlisted(
    folder: Entry, inspection: Inspection, index: Entry, listed: list[str], names: set[str]
) -> None:
    ours = {_series_of(name) for name in listed} - {None}
    unlisted = [file for file in inspection.unclaimed(folder) if _series_of(file.name) in ours]
    for file, contents in read_files(inspection, unlisted):
        if lost := [tensor.name for tensor in contents.tensors if tensor.name not in names]:
            text = f"does not list {file.name}, so its {counted(len(lost), 'tensor')} will not load"
            inspection.fail("bad-metadata", index.path, text, lost[0])
        else:
            inspection.fail("leftover", file.path, f"is not listed in {index.name}")


def _check_total(
    folder: Entry, inspection: Inspection, index: Entry, data: Json, tensors: list[Tensor]
) -> None:
    metadata = data.get("metadata")
    claimed = metadata.get("total_size") if isinstance(metadata, dict) else None
    actual = sum(tensor.elements * BITS.get(tensor.dtype, 8) for tensor in tensors) // 8
    if not is_count(claimed) or claimed == actual:
        return
    listed = sorted(set(data["weight_map"].values()))
    series = _series_of(listed[0])
    gaps = list(_gaps(series, listed)) if series and claimed > actual else []
    for name in gaps:
        inspection.require(folder, name, f" from the numbered shards, and from {index.name}")
    if not gaps:
        text = f"gives a total_size of {claimed:,}, and the tensors take {actual:,} bytes"
        inspection.fail("leftover", index.path, text)


def _series_of(name: str) -> Series | None:
    match = _SHARD.fullmatch(name)
    return (match[1], match[3], match[4]) if match else None


def _series(files: list[Entry]) -> dict[Series, list[Entry]]:
    found: dict[Series, list[Entry]] = {}
    for file in files:
        if series := _series_of(file.name):
            found.setdefault(series, []).append(file)
    return found


def _gaps(series: Series, names: list[str]) -> Iterator[str]:
    prefix, count, suffix = series
    digits = [match[2] for name in names if (match := _SHARD.fullmatch(name))]
    numbers = set(map(int, digits))
    expected = range(int(count)) if 0 in numbers else range(1, int(count) + 1)
    for number in islice((n for n in expected if n not in numbers), _MOST_NAMED):
        yield f"{prefix}-{number:0{len(digits[0])}}-of-{count}{suffix}"
