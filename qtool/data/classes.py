"""From the names of classes to their indices, by a list of classes or else by the alphabet."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from qtool.data.delimited import COMMENT, column_key, split_rows, to_number
from qtool.data.kinds import kind_by_name
from qtool.data.naming import plain_name
from qtool.data.text import excerpt, read_lines, reading
from qtool.errors import FileError
from qtool.model import Model

CLASS_LIST = re.compile(r"(?i)(classes|class_?names|labels|label_?map)\.txt|classes\.csv|.+\.names")
_HEADINGS = r"(class|label|category|name)(e?s|_names?)?|id|index"
_INDEX_FIRST, _INDEX_LAST = r"(?P<index>\d+)[\s:,;.]+(?P<name>.+)", r"(?P<name>.+?)\s*[:,;\t]\s*(?P<index>\d+)"


def class_key(name: str) -> str:
    return re.sub(r"[\s_]+", " ", plain_name(name)).strip(" \"'")


def parse_class_list(lines: Iterable[str], source: str, classes: int | None) -> list[str]:
    """Names one a line or all on one, with or without their indices. A name may hold commas, as ImageNet's do."""
    names = [name for line in lines if (name := line.strip(",; \t\r\n\ufeff")) and not COMMENT.match(line)]
    if len(names) > 1 and len(names) != classes:
        words = re.split(r"[,;\t]", names[0])
        names = names[all(re.fullmatch(_HEADINGS, column_key(word.strip(" \"'"))) for word in words) :]
    if len(names) == 1 and classes != 1:
        names = [cell for row in split_rows([names[0].strip("[]")], source) for cell in row.cells if cell]
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        found = [re.fullmatch(pattern, name.replace('"', "")) for name in names]
        if classes and not any(found[:-classes]):  # a title
            found = found[-classes:]
        numbered = {int(match["index"]): match["name"] for match in found if match}
        if sorted(numbered) in (list(range(len(found))), list(range(1, len(found) + 1))):
            return [class_key(numbered[index]) for index in sorted(numbered)]
    return list(map(class_key, names))


def class_lists(model: Model, labels: str, data: Iterable[str], classes: int | None) -> dict[str, list[str]]:
    """By where they are from: the lists beside the labels or in the data's folders, or else those in the model."""
    found = {}
    for path in _list_files(labels, data):
        names = parse_class_list(read_lines(path), path, classes)
        # A labels.txt may as well hold the label of each sample.
        has_files = any(kind_by_name(word) for name in names[-1:] for word in re.split(r"[,;\s]", name))
        if not os.path.basename(path).lower().startswith("labels") or not (
            has_files or 2 * len({*names}) <= len(names)
        ):
            found[path] = names
    return found or packed_lists(model, classes)


def packed_lists(model: Model, classes: int | None) -> dict[str, list[str]]:
    return {
        f"{name} in {model.path}": parse_class_list(text.decode("utf-8-sig", "replace").splitlines(), name, classes)
        for name, text in model.attachments.items()
        if name.endswith(".txt")
    }


def _list_files(labels: str, data: Iterable[str]) -> Iterator[str]:
    beside = os.path.dirname(labels) or os.curdir if os.path.isfile(labels) else labels
    for folder in dict.fromkeys(filter(os.path.isdir, (beside, *data))):
        with reading(folder):
            paths = [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if CLASS_LIST.fullmatch(name)]
        yield from (
            path for path in paths if os.path.isfile(path) and os.path.realpath(path) != os.path.realpath(labels)
        )


def class_indices(names: Collection[str], lists: dict[str, list[str]], source: str, classes: int) -> dict[str, int]:
    """`names` has every class that occurs, also among the samples that are not in use."""
    keys = {name: class_key(name) for name in names}
    # A model may also carry a vocabulary or a licence.
    lists = {
        origin: listed
        for origin, listed in lists.items()
        if os.path.isfile(origin) or len(listed) == classes or {*keys.values()} <= {*listed}
    }
    for origin, listed in lists.items():
        if len(listed) != classes:
            cause = f"lists {len(listed)} classes, but the model has {classes}: {_some(listed)}"
            raise FileError(
                origin, cause, "Give a classes.txt with just their names, one a line, in the model's order."
            )
    fitting = {origin: listed for origin, listed in lists.items() if {*keys.values()} <= {*listed}}
    if lists and not fitting:
        origin, listed = next(iter(lists.items()))
        unknown = next(name for name, key in keys.items() if key not in listed)
        raise FileError(source, f"{excerpt(unknown)} is not among the class names of {origin}", "Spell it as they do.")
    if len({tuple(listed) for listed in fitting.values()}) > 1:
        raise FileError(source, f"the lists of classes differ: {' and '.join(fitting)}", "Keep only the model's.")
    # Without a list, as Keras and torchvision number them.
    order = next(iter(fitting.values()), None) or list(dict.fromkeys(keys[name] for name in sorted(names)))
    if len(order) != classes:
        cause = f"names {len(order)} classes, but the model has {classes}, so their indices cannot be told"
        remedy = "Check those names, or put a classes.txt with it that lists all, one a line, in the model's order."
        raise FileError(source, f"{cause}: {_some(order)}", remedy)
    places = {key: index for index, key in reversed(list(enumerate(order)))}
    return {name: places[key] for name, key in keys.items()}


def are_indices(names: Sequence[str]) -> bool:
    return 2 * sum(to_number(name) is not None for name in names) > len(names)


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(excerpt, names[:5])) + ", ..." * (len(names) > 5)
