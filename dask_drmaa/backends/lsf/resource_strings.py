"""Split and join LSF's resource requirement strings, which are the values of ``bsub -R``."""

import itertools
import re
from collections.abc import Iterator

#: The name of a string with braces, such as ``1*{mem>9} + 4*{mem>1}``. It cannot be split.
COMPOUND = "compound"
_SECTION = r"\b(select|order|rusage|span|same|cu|affinity)\s*\[((?:[^][]|\[[^]]*\])*)\]"
#: In a usage string, these apply to all resources between two commas.
_TIMING = r"\b(duration|decay)="


def split(text: str) -> Iterator[tuple[str, str]]:
    """Yield each request in a string as (name, section). Each reserved resource is a request."""
    if "{" in text:
        yield COMPOUND, text
        return
    if selection := re.sub(_SECTION, "", text).strip():
        yield "select", f"select[{selection}]"
    for name, body in re.findall(_SECTION, text):
        if name != "rusage":
            yield name, f"{name}[{body}]"
            continue
        for group in [body] if "||" in body else body.split(","):
            for usage in group.split(":") if _is_plain(group) else [group]:
                yield f"rusage {usage.partition('=')[0].strip()}", f"rusage[{usage.strip()}]"


def join(sections: list[str]) -> str:
    """Return one string that asks for all these sections, as LSF merges several ``-R``."""
    bodies: dict[str, list[str]] = {"select": [], "order": [], "same": [], "rusage": []}
    others = []
    for section in sections:
        name, _, body = section.removesuffix("]").partition("[")
        if name in bodies and "{" not in section:
            bodies[name].append(body)
        else:
            others.append(section)
    conditions = bodies["select"]
    merged = {
        "select": " && ".join(f"({it})" if len(conditions) > 1 else it for it in conditions),
        "order": ":".join(bodies["order"]),
        "same": ":".join(bodies["same"]),
    }
    usage = [f"rusage[{_join_usage(bodies['rusage'])}]"] if bodies["rusage"] else []
    return " ".join(
        [*(f"{name}[{body}]" for name, body in merged.items() if body), *others, *usage]
    )


def _join_usage(usages: list[str]) -> str:
    """Join usage strings. Each alternative of one gets all resources of the others."""
    alternatives = []
    for choice in itertools.product(*(usage.split("||") for usage in usages)):
        groups = [group.strip() for usage in choice for group in usage.split(",")]
        plain, timed = filter(_is_plain, groups), itertools.filterfalse(_is_plain, groups)
        alternatives.append(",".join(filter(None, [":".join(plain), *timed])))
    return "||".join(alternatives)


def _is_plain(usage: str) -> bool:
    """Return whether a usage string has neither alternatives nor a duration."""
    return "||" not in usage and not re.search(_TIMING, usage)
