"""Dictionary encoding of text columns, and their conversion to ids and numbers, once per distinct value."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embscale.data.schema import IdForm
from embscale.runtime.errors import UserError

MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "(null)", "none", "nil", "undefined", "(not set)"}
MISSING |= {"\\n", "-", "?"}
RATING = re.compile(r"[-+]?(\d|[1-9][05]|100)([.,]\d+)?(e[-+]0\d)?|true|false|yes|no|x|nan?", re.IGNORECASE)
MAX_STRING_BYTES = 2**31 - 2
"""The capacity of one Arrow string array, whose offsets are 32-bit."""

_BOOLEANS = {"1": "true|t|yes|y|positive|like|wahr|vrai", "0": "false|f|no|n|negative|dislike|falsch|faux"}
_WHOLE_DECIMAL = r"^(-?\d+)[.,]0+$|^(0)E-\d+$"  # decimal types print zero as 0E-9

Mask = NDArray[np.bool_]
Codes = NDArray[np.int32]
"""Each row's index into a column's distinct values, or -1 for a blank."""


def widen_offsets(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the text `column` with 64-bit offsets if one array could not contain all its chunks."""
    return column.cast(pa.large_string()) if column.nbytes > MAX_STRING_BYTES else column


def encode_column(column: pa.ChunkedArray) -> tuple[Codes, pa.Array]:
    """Return the codes of `column` and its distinct values, which are stripped of surrounding whitespace."""
    encoded = pc.dictionary_encode(widen_offsets(column))
    if not len(encoded):
        return np.empty(0, np.int32), pa.array([], pa.string())
    values = encoded.chunk(encoded.num_chunks - 1).dictionary
    values = values if values.nbytes > MAX_STRING_BYTES else values.cast(pa.string())
    codes = pa.concat_arrays([chunk.indices for chunk in encoded.chunks]).fill_null(-1).to_numpy()
    trimmed = pc.utf8_trim_whitespace(values)
    blank = pc.equal(trimmed, "")
    if not trimmed.equals(values) or blank.true_count:
        return merge_values(codes, pc.if_else(blank, None, trimmed))
    return codes, values


def merge_values(codes: Codes, replacements: pa.Array) -> tuple[Codes, pa.Array]:
    """Return the codes and distinct values after value i is replaced by `replacements[i]`. A null becomes a blank."""
    merged = pc.dictionary_encode(replacements)
    return broadcast_to_rows(merged.indices.fill_null(-1).to_numpy(), codes, -1), merged.dictionary


def broadcast_to_rows(per_value: np.ndarray, codes: np.ndarray, blank: float) -> np.ndarray:
    """Return `per_value[codes]`, with `blank` where the code is -1."""
    return np.append(per_value, per_value.dtype.type(blank))[codes]


def matches_all(values: pa.Array, pattern: str) -> bool:
    """Return whether all `values` match the regular expression `pattern`. A mismatch usually shows in the first few."""
    return not any(pc.match_substring_regex(part, pattern).false_count for part in (values[:100], values))


def is_missing(values: pa.Array) -> pa.Array:
    """Return a mask of the `values` that are missing-value markers, such as NA."""
    short = pc.less_equal(pc.binary_length(values), max(map(len, MISSING)))
    return pc.replace_with_mask(short, short, pc.is_in(pc.ascii_lower(values.filter(short)), pa.array(MISSING)))


def encode_ids(
    column: pa.ChunkedArray, role: str, notes: list[str] | None = None, form: IdForm | None = None
) -> tuple[Codes, pa.Array, IdForm]:
    """Return the codes, the distinct ids in byte order, and the form of the ids in `column`.

    Args:
        role: `user` or `item`, for messages.
        notes: Receives a line for each normalisation: missing-value markers become blanks, and `7.0` becomes `7`.
            With None, ids are kept verbatim.
        form: The form of the study's ids, which replaces detection.
    """
    codes, values = encode_column(column)
    del column  # the caller holds no other reference, so this lowers the peak memory
    pa.default_memory_pool().release_unused()
    markers = [] if notes is None else _find_missing_markers(codes, values, form)
    if notes is not None:
        if markers:
            notes.append(f"the {role} {' or '.join(markers)} is taken as missing; dataset.verbatim_ids=true keeps it")
            codes, values = merge_values(codes, pc.if_else(pc.is_in(values, pa.array(markers)), None, values))
        if merged := _merge_whole_decimals(codes, values, form):
            notes.append(f"{role} ids such as 7.0 are read as 7; dataset.verbatim_ids=true keeps their spelling")
            codes, values = merged
        if form and form.suffix:
            values = pc.replace_substring_regex(values, r"^(-?\d+)$", rf"\1{form.suffix}")
    if len(broken := _filter_matches(values, b"\n", r"\n")):
        raise UserError(
            f"the {role} id {broken[0].as_py()[:60]!r} contains a newline, probably from an unclosed quote. Fix the "
            "file, or pass dataset.quotes=false if quotes are ordinary characters in it"
        )
    if len(rounded := _filter_matches(values, b"+", r"^\d([.,]\d+)?E\+\d\d$|^\d[.,]\d+e\+[1-9]\d$")):
        raise UserError(
            f"the {role} id {rounded[0]} has been rounded by a spreadsheet, so different {role}s may have merged. "
            "Export the file again with that column formatted as text"
        )
    form = form or IdForm(is_integer=matches_all(values, r"^-?\d+$"), missing_markers=tuple(sorted(markers)))
    order = _sort_bytewise(values)
    indices = np.empty(len(values), np.int32)
    indices[order] = np.arange(len(values), dtype=np.int32)
    return broadcast_to_rows(indices, codes, -1), values.take(order), form


def cast_numbers(values: pa.Array, booleans: bool = True) -> NDArray[np.float64]:
    """Return `values` as floats, with NaN for non-numbers. With `booleans`, words such as `true` and `f` are 1 or 0."""
    text = pc.replace_substring(values, ",", ".")
    for digit, words in _BOOLEANS.items() if booleans else ():
        text = pc.replace_substring_regex(text, f"(?i)^({words})$", digit)
    is_number = pc.match_substring_regex(text, r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
    return np.asarray(pc.if_else(is_number, text, None).cast(pa.float64()).to_numpy(zero_copy_only=False))


def strip_zero_fractions(values: pa.Array) -> pa.Array:
    """Return `values` with whole decimals such as `7.0` spelled as integers."""
    return pc.replace_substring_regex(values, _WHOLE_DECIMAL, r"\1\2")


def parse_numbers(values: pa.Array, role: str) -> NDArray[np.float64]:
    """Return the distinct `values` of the `role` column as floats, with NaN for missing-value markers.

    Raises:
        UserError: A value is not a number, or its comma is ambiguous.
    """
    if len(commas := _filter_matches(values, b",", ",")) and matches_all(commas, r"^[1-9]\d{0,2},\d{3}$"):
        raise UserError(f"the comma in the {role} {commas[0]} could mark decimals or thousands: save it without one")
    numbers = cast_numbers(values, booleans=role == "rating")
    unparsed = values.filter(np.isnan(numbers))
    if len(invalid := unparsed.filter(pc.invert(is_missing(unparsed)))):
        raise UserError(f"the {role} {invalid[0].as_py()!r} is not a number. Fix the file, or check dataset.{role}")
    return numbers


def _find_missing_markers(codes: Codes, values: pa.Array, form: IdForm | None) -> list[str]:
    """Return the markers such as NA, if the other ids are integers or one marker is by far the most frequent id."""
    if not (missing := is_missing(values)).true_count:
        return []
    markers: list[str] = values.filter(missing).to_pylist()
    if form and (form.is_integer or {*markers} <= {*form.missing_markers}):
        return markers
    mask, row_counts = missing.to_numpy(zero_copy_only=False), np.bincount(codes + 1, minlength=len(values) + 1)[1:]
    is_numeric = not mask.all() and matches_all(values.filter(~mask), rf"^-?\d+$|{_WHOLE_DECIMAL}")
    return markers if is_numeric or row_counts[mask].max() > 3 * row_counts[~mask].max(initial=1) else []


def _merge_whole_decimals(codes: Codes, values: pa.Array, form: IdForm | None) -> tuple[Codes, pa.Array] | None:
    """Return the column with `7.0` replaced by `7`, if its ids are integers or it has both spellings."""
    decimals = pa.concat_arrays([_filter_matches(values, mark, r"^-?\d+[.,]\d+$") for mark in (b".", b",")])
    is_integer = bool(form and form.is_integer)
    if not len(decimals) or not (is_integer or matches_all(decimals, _WHOLE_DECIMAL)):  # 1.000 may precede 1.001
        return None
    merged = merge_values(codes, strip_zero_fractions(values))
    is_integer = is_integer or (not form and matches_all(merged[1], r"^-?\d+$"))
    return merged if is_integer or len(merged[1]) < len(values) else None


def _sort_bytewise(values: pa.Array) -> NDArray[np.int64]:
    """Return the indices that sort `values` by bytes. Sorting the first eight as an integer leaves few ties, fast."""
    binary = values.view(pa.binary() if values.type == pa.string() else pa.large_binary())
    prefixes = pc.ascii_rpad(pc.binary_slice(binary, 0, 8).view(values.type), 8, "\0")
    keys = np.frombuffer(prefixes.buffers()[2] or b"", ">u8", len(values)).astype(np.uint64)
    del prefixes
    order = np.argsort(keys)
    same = np.diff(keys[order]) == 0
    tied = np.flatnonzero(np.append(same, False) | np.append(False, same)) if len(keys) else order
    order[tied] = order[tied][pc.sort_indices(values.take(order[tied])).to_numpy()]
    return order


def _filter_matches(values: pa.Array, required_byte: bytes, pattern: str) -> pa.Array:
    """Return the `values` that match `pattern`, which is skipped if no value contains `required_byte`."""
    is_possible = required_byte in bytes(values.buffers()[2] or b"")
    return values.filter(pc.match_substring_regex(values, pattern)) if is_possible else values[:0]
