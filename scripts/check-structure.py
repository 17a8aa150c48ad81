#!/usr/bin/env python3
"""Checks the rules that docs/architecture.md gives for the modules of src/."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# Each may import only those before it, so there is no cycle.
LAYERS = [
    "mutex", "stack", "error", "log", "names", "background", "group", "settings", "memory", "storage",
    "part", "plan", "stats", "profile", "wire", "link", "protocol", "path", "engine", "replay",
    "progress", "comm", "window", "safe",
]  # fmt: skip
PURE = {"plan", "wire", "link", "protocol"}
IMPURE = re.compile(r"\b(Instant|SystemTime|wall_clock|libc|rustix|Transport|std::(env|fs|io|net|thread))\b")
MAX_IMPL_FILES = 4
MAX_UNSAFE_FILES = 27

TEXT = re.compile(r'//.*|/\*[\s\S]*?\*/|\'(?:\\.|[^\\\'])\'|"(?:\\[\s\S]|[^\\"])*"')
INHERENT_IMPL = re.compile(r"^\s*impl(?:<[^{]*?>)?\s+(?![^{]*\bfor\s)(?:\w+::)*(\w+)", re.MULTILINE)
DEFINITION = re.compile(r"\b(?:struct|enum|union)\s+(\w+)")


def first_names(tree: str) -> list[str]:
    """The first name of each path in the `a::b` or `{a::{b, c}, d}` with which `tree` begins."""
    if not tree.startswith("{"):
        return re.findall(r"^\w+", tree)
    depth, outermost = 0, ""
    for character in tree:
        depth += (character == "{") - (character == "}")
        if depth == 0:
            break
        outermost += character if depth == 1 else ""
    return re.findall(r"[{,]\s*(\w+)", outermost)


def re_exports(root: str) -> dict[str, str]:
    """The module behind each name that lib.rs exports."""
    uses = re.findall(r"^pub use (\w+)::([^;]+);", root, re.MULTILINE)
    return {name: module for module, names in uses for name in re.findall(r"\w+", names)}


def imports(path: Path, code: str) -> Iterator[str]:
    """The names that `code` takes from the root of the crate."""
    depth = len(path.parts) - (path.name == "mod.rs")
    # Inside an inline module, `super` is the file itself.
    above_inline_modules = re.split(r"\bmod \w+ \{", code)[0]
    for start, text in [("crate::", code), ("super::" * depth, above_inline_modules)]:
        for match in re.finditer(rf"(?<![\w:]){start}", text):
            yield from first_names(text[match.end() :])


def faults(src: Path) -> Iterator[str]:
    files = {it.relative_to(src): TEXT.sub(" ", it.read_text()) for it in sorted(src.rglob("*.rs"))}
    exported = re_exports(files.pop(Path("lib.rs")))
    folder = {path: path.parts[0].removesuffix(".rs") for path in files}
    defined = {(folder[path], name) for path in files for name in DEFINITION.findall(files[path])}
    extended: dict[tuple[str, str], set[str]] = defaultdict(set)
    for path, code in files.items():
        module = folder[path]
        for name in INHERENT_IMPL.findall(code):
            extended[module, name].add(str(path))
            if (module, name) not in defined:
                yield f"src/{path} extends {name}, which belongs to another folder"
        if module == "bin":
            continue
        if module not in LAYERS:
            yield f"src/{path} is in no layer: give {module} its place in {Path(__file__).name}"
            continue
        forbidden = {"raw", *LAYERS[LAYERS.index(module) + 1 :]}
        for other in sorted({exported.get(name, name) for name in imports(path, code)} & forbidden):
            yield f"src/{path} imports {other}, which is above it, so imports can form a cycle"
        if module in PURE and (impure := IMPURE.search(code)):
            yield f"src/{path} uses {impure[0]}, but {module} does no I/O and reads no clock"
    for (_, name), paths in extended.items():
        if len(paths) > MAX_IMPL_FILES:
            yield f"{name} has impls in over {MAX_IMPL_FILES} files: {', '.join(sorted(paths))}"
    unsafe = sum("allow(unsafe_code" in files[it] for it in files if folder[it] not in ("safe", "bin"))
    if unsafe > MAX_UNSAFE_FILES:
        yield f"{unsafe} files outside safe/ and bin/ allow unsafe code; the limit is {MAX_UNSAFE_FILES}"
    most = max(map(len, extended.values()))
    print(f"src/: no type has impls in over {most} files, and {unsafe} files allow unsafe code")


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]))) or None)
