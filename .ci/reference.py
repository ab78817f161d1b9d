"""Write docs/api.md from the docstrings, or with --check fail if it is out of date."""

import argparse
import inspect
import re
import sys
import textwrap
import typing
from functools import cached_property
from pathlib import Path

import bayeskme as bk

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRO = """# API reference

`make reference` writes this page from the docstrings. `bk` is `import bayeskme as bk`. Classes
are mostly results, which you get from a call. [Data](data.md) says
what a table or a `key` can be, and [notation](notation.md) what the shared argument names mean."""

# A name goes under the topic that has the longest prefix of its module.
TOPICS = {
    "Comparing and testing": ["discrepancy", "posteriors.witness"],
    "Embeddings": ["embeddings"],
    "Error bars": ["posteriors"],
    "Many groups": ["posteriors.pooled"],
    "Conditioning and Bayes' rule": [
        "embeddings.conditioning",
        "embeddings.operators",
        "posteriors.conditional",
        "posteriors.regression",
        "posteriors.bayesimp",
    ],
    "Samples from embeddings": ["embeddings.samples"],
    "Calibration": ["calibration"],
    "Differentiable simulators": ["calibration.differentiable"],
    "Instruments and moments": ["causal"],
    "Counterfactuals": ["causal.counterfactual"],
    "Learning on distributions": ["learning"],
    "Kernels": ["kernels"],
    "Large data": ["streaming", "numerics"],
}
# The layers call these on each other, with matrices that are already read and checked.
INTERNAL = re.compile(
    r"_(?!_call__).*|(.*_)?at|of|between|from_rows|aligned|bind|batch|bounds_from|columns_read"
    r"|diagonal|distances|frequencies|label|numpy_safe|outside|pairwise|read_queries|report"
    r"|retuned|schema|shape_smoother|signed|sites|slope|(Conditional.*|BayesRule)\.predict"
    r"|(?!Radial).*\.profile|.*Posterior\.fit"
)
WRAPPER = textwrap.TextWrapper(96, subsequent_indent="    ", break_on_hyphens=False)


def is_ours(item: object) -> bool:
    return getattr(item, "__module__", "").startswith("bayeskme.")


def function_of(member: object) -> object:
    return member.func if isinstance(member, cached_property) else getattr(member, "fget", member)


def members(cls: type, listed: dict) -> dict:
    """The methods and properties of a class, but for those that a listed base explains."""
    bases = [base for base in cls.__mro__[1:] if base in listed]
    found = {}
    for owner in [owner for owner in cls.__mro__ if is_ours(owner)]:
        for name, member in vars(owner).items():
            function = inspect.unwrap(function_of(member))
            if not inspect.isfunction(function) or not is_ours(function):
                continue
            if INTERNAL.fullmatch(name) or INTERNAL.fullmatch(f"{cls.__name__}.{name}"):
                continue
            is_implied = name == "__call__" or any(hasattr(base, name) for base in bases)
            if not is_implied or (owner is cls and function.__doc__):
                found.setdefault(name, member)
    return found


def classes_in(annotation: object) -> list[type]:
    if inspect.isclass(annotation) and is_ours(annotation):
        return [] if ".numerics." in annotation.__module__ else [annotation]
    return [cls for part in typing.get_args(annotation) for cls in classes_in(part)]


def results(item: object) -> list[type]:
    """What a function returns, or what a class's methods and documented attributes give."""
    if not inspect.isclass(item):
        return classes_in(inspect.signature(item).return_annotation)
    fields = inspect.get_annotations(item).items()
    documented = [hint for name, hint in fields if re.search(f"{name}[:`]", item.__doc__ or "")]
    return [cls for hint in documented for cls in classes_in(hint)] + [
        cls for member in members(item, {}).values() for cls in results(function_of(member))
    ]


def public_names() -> dict:
    """Every object to document, with its title."""
    titles = {}
    for prefix in ("", "kernels.", "methods.", "learning."):
        module = getattr(bk, prefix[:-1]) if prefix else bk
        titles |= {getattr(module, name): f"bk.{prefix}{name}" for name in module.__all__}
    items = [item for item in titles if not inspect.ismodule(item)]
    if hidden := {cls.__name__ for item in items for cls in results(item) if cls not in titles}:
        sys.exit(f"Public calls return {sorted(hidden)}, which must be exported too.")
    return {item: titles[item] for item in items}


def topic(item: object) -> str:
    module = item.__module__.removeprefix("bayeskme.")
    matches = [(p, title) for title, ps in TOPICS.items() for p in ps if module.startswith(p)]
    if not matches:
        sys.exit(f"Give `{module}` a topic in {__file__}.")
    return max(matches)[1]


def link(item: object, titles: dict) -> str:
    return f"[`{item.__name__}`](#{titles[item].replace('.', '').lower()})"


def call(name: str, item: object) -> str:
    signature = inspect.signature(item)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{inspect.Signature([p for p in bare if p.name != 'self'])}".replace("'", '"')


def prose(item: object) -> str:
    """The docstring as Markdown: an `Args:` or `Attributes:` section becomes a list."""

    def section(match: re.Match) -> str:
        body = re.sub(r"(?m)^(\*{0,2}\w+(?:, \w+)*): ", r"- `\1`: ", textwrap.dedent(match[2]))
        return f"{match[1]}:\n\n" + re.sub(r"(?m)^ {4}", "  ", body)

    text = inspect.cleandoc(item.__doc__ or "")
    if text.startswith(f"{item.__name__}("):  # a dataclass or named tuple wrote it
        return ""
    return re.sub(r"(?m)^(Args|Attributes|Returns|Raises):\n((?: {4}.*\n?)+)", section, text)


def describe(item: object, titles: dict) -> str:
    returned = [] if inspect.isclass(item) else [link(cls, titles) for cls in results(item)]
    return "\n\n".join(filter(None, [prose(item), *(f"Result: {name}." for name in returned)]))


def entry(item: object, titles: dict, returned: set) -> list[str]:
    blocks = [f"### {titles[item]}"]
    is_warning = inspect.isclass(item) and issubclass(item, Warning)
    if not (is_warning or inspect.isabstract(item) or item in returned):
        lines = WRAPPER.fill(call(titles[item], item))
        blocks.append(f"```py\n{lines}\n```")  # CI runs the blocks that are marked `python`
    blocks.append(describe(item, titles))
    if inspect.isclass(item):
        bases = [link(base, titles) for base in item.__mro__[1:] if base in titles]
        blocks += [f"Extends {base}." for base in bases[:1]]
        bullets = []
        for name, member in members(item, titles).items():
            function = function_of(member)
            head = call(name, function) if function is member else name
            text = describe(function, titles).replace("\n\nResult: ", " Result: ")
            bullets.append(f"- **`{head}`** {textwrap.indent(text, '  ').lstrip()}".rstrip())
        blocks += ["Methods and properties:", "\n".join(bullets)] if bullets else []
    return blocks


def page() -> str:
    titles = public_names()
    # Users receive these classes and do not build them, so no constructor is shown.
    returned = {cls for item in titles for cls in results(item)} | {bk.DirichletPosterior, bk.Study}
    returned -= {*(cls for cls in returned if "kernels." in titles[cls]), bk.Runs, bk.Solution}
    ordered = sorted(
        titles, key=lambda item: (item in returned, inspect.isclass(item), item.__name__)
    )
    index, body = ["| Topic | Names |", "|---|---|"], []
    for title in TOPICS:
        if items := [item for item in ordered if topic(item) == title]:
            index.append(f"| {title} | {', '.join(link(item, titles) for item in items)} |")
            body += [f"## {title}", *(b for item in items for b in entry(item, titles, returned))]
    return "\n\n".join(filter(None, [INTRO, "\n".join(index), *body])) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing")
    if not parser.parse_args().check:
        PAGE.write_text(page(), "utf-8")
    elif PAGE.read_text("utf-8") != page():
        sys.exit("docs/api.md is out of date: run `make reference`.")
