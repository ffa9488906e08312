"""Lists the engine rules whose cited code differs in a source tree from the code that they were read from.

    python tools/compare_rules.py TREE [--record]

TREE is a checkout or an unpacked wheel of vLLM, vllm-ascend or SGLang, or a site-packages folder. Nothing in it is run.
Comments, docstrings and layout do not count, and neither does moving a definition to another file. The exit status is 1
if any cited code has changed. When the listed rules have been checked, --record takes TREE as the new reference.

A rule cites code in its `source`, as `path.py, name, name; path.py`. Without names, the whole file counts.
"""

import argparse
import ast
import hashlib
import json
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from octavo.deploy.compatibility import RULES
from octavo.deploy.rules import Fault, Rule

RECORD = Path(__file__).with_name("cited_code.json")
PACKAGES = "vllm", "vllm_ascend", "sglang"


class Citation(NamedTuple):
    path: str  # from the package's parent
    name: str  # empty for the whole file

    def __str__(self) -> str:
        return f"{self.path}, {self.name}" if self.name else self.path


def citations(rule: Rule) -> list[Citation]:
    """Other parts of a source, such as a user's report, are left out."""
    found = []
    for path, *names in (part.strip().split(", ") for part in rule.source.split(";")):
        if path.endswith(".py"):
            full = path if path.partition("/")[0] in PACKAGES else f"vllm/{path}"
            found += [Citation(full, name) for name in names or [""]]
    return found


def current_rules() -> list[Rule]:
    """Those that hold up to the newest release. The others are about code that can no longer change."""
    return [rule for kernels, faults in RULES.values() for rule in (*kernels, *faults) if rule.last is None]


def rules_by_citation() -> dict[Citation, list[Rule]]:
    citing = defaultdict(list)
    for rule in current_rules():
        for citation in citations(rule):
            citing[citation].append(rule)
    return citing


@cache
def _parse(file: Path) -> ast.Module:
    module = ast.parse(file.read_bytes())
    for node in ast.walk(module):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body[0] = ast.Pass()
        elif isinstance(node, ast.Import | ast.ImportFrom):
            vars(node).update(module="", level=0)  # What is imported counts, and not from where.
    return module


def _defines(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        return node.name == name
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return any(isinstance(target, ast.Name) and target.id == name for target in targets)


def fingerprint(file: Path, name: str) -> str | None:
    """None if the file or the name is not there."""
    if not file.is_file():
        return None
    nodes = [node for node in ast.walk(_parse(file)) if _defines(node, name)] if name else [_parse(file)]
    # Python's versions differ in the parentheses and quotes that they write.
    text = "".join(map(ast.unparse, nodes)).translate(str.maketrans("", "", "()'\"\\"))
    return hashlib.sha256(text.encode()).hexdigest()[:12] if nodes else None


def _difference(root: Path, citation: Citation, recorded: str | None) -> str | None:
    if now := fingerprint(root / citation.path, citation.name):
        return None if now == recorded else "changed"
    files = (root / citation.path.partition("/")[0]).rglob("*.py") if citation.name else ()
    holders = (file for file in files if citation.name.encode() in file.read_bytes())
    elsewhere = {found: file for file in holders if (found := fingerprint(file, citation.name))}
    if recorded in elsewhere:
        return None
    return f"changed, and now in {min(elsewhere.values()).relative_to(root)}" if elsewhere else "gone"


def _label(rule: Rule) -> str:
    return rule.id if isinstance(rule, Fault) else f"the kernel {vars(rule)['name']!r}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tree", type=Path)
    parser.add_argument("--record", action="store_true")
    args = parser.parse_args()
    # SGLang's checkout has its package in python/, and TREE may be the package itself.
    parents = args.tree, args.tree / "python", args.tree.resolve().parent
    roots = {name: root for name in PACKAGES for root in reversed(parents) if (root / name / "__init__.py").is_file()}
    if not roots:
        parser.error(f"{args.tree} has none of the packages {', '.join(PACKAGES)}")
    citing, record = rules_by_citation(), json.loads(RECORD.read_text())
    here = {citation: roots[package] for citation in citing if (package := citation.path.partition("/")[0]) in roots}

    if args.record:
        found = {str(citation): fingerprint(root / citation.path, citation.name) for citation, root in here.items()}
        if missing := [citation for citation, value in found.items() if not value]:
            parser.error("correct these citations first:\n  " + "\n  ".join(missing))
        kept = {str(citation): record.get(str(citation)) for citation in citing}
        RECORD.write_text(json.dumps(kept | found, indent=1, sort_keys=True) + "\n")
        return 0
    changed = 0
    for citation, root in sorted(here.items()):
        if difference := _difference(root, citation, record.get(str(citation))):
            changed += 1
            print(f"{citation}: {difference}\n  {', '.join(dict.fromkeys(map(_label, citing[citation])))}")
    print(f"{changed} of the {len(here)} cited parts of {' and '.join(roots)} differ.")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
