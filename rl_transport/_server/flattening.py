"""Joining the top-level statements of a common script, so that Redis has little to set up.

At every call Lua makes an object for each function, and one for each variable that functions
share, and later collects them. So the functions become the branches of one, which is called with
a branch's number, and the constants are written out where they are used. Lua lets that function
use 60 variables from outside, and refuses to load a script that needs more.
"""

import re
from collections import Counter

_FUNCTION = re.compile(r"(?:local )?function (\w+)\(([\w, ]*)\)(.*)end\s*", re.DOTALL)
_LITERAL = re.compile(r"-?\d+|(?:(?:OBJECT|PREFIX) \.\. )?'[^']*'")
_DECLARATION = re.compile(r"local [\w, ]+\s*")
_DEFINED = re.compile(r"(?:local )?function (\w+)\(|local ([\w, ]+)|((?:\w+__\w+(?:, )?)+) =")
_USE = re.compile(r"'[^']*'|(?<![\w.:])(function )?(\w+)(\(\)?)?")
_WORD = re.compile(r"\w+")


def defined_by(statement: str) -> list[str]:
    found = _DEFINED.match(statement)
    return _WORD.findall("".join(found.groups(""))) if found else []


def flattened(statements: list[str], body: str) -> str:
    """The `statements` come in the order in which they must run, and no two define one name."""
    names = Counter(name for each in statements for name in defined_by(each))
    assert max(names.values()) == 1, f"two modules define {names.most_common(1)}"
    uses = _USE.findall("".join(statements) + body)
    # A function that is passed as a value stays, and so does one whose name has another use too.
    not_just_called = Counter(name for is_defined, name, call in uses if is_defined or not call)
    functions: list[re.Match[str]] = []
    constants: dict[str, str] = {}
    others = []
    for each in statements:
        if (found := _FUNCTION.fullmatch(each)) and not_just_called[found[1]] == 1:
            functions.append(found)
        elif its_constants := _constants_of(each):
            constants |= its_constants
        elif not _DECLARATION.fullmatch(each):
            others.append(each.removeprefix("local "))
    numbers = {found[1]: number for number, found in enumerate(functions)}

    def rewritten(use: re.Match[str]) -> str:
        if use[2] in numbers:
            return f"_call({numbers[use[2]]}{')' if use[3] == '()' else ', '}"
        return constants.get(use[2], use[0])

    # What a kind leaves out of an optional interface must be nil, so such names are declared too.
    variables = {*names, *(name for _, name, _ in uses if "__" in name)} - {*numbers, *constants}
    slots = [f"_{at}" for at in range(max(found[2].count(",") + 1 for found in functions))]
    text = (
        f"local {', '.join(sorted(variables))}\n"
        f"local function _call(_number, {', '.join(slots)})\n{_branches(functions, 0, slots)}end\n"
        f"{''.join(others)}{body}"
    )
    return _USE.sub(rewritten, text)


def _constants_of(statement: str) -> dict[str, str]:
    """Empty unless it gives names in capitals to literals or to keys."""
    names, values = defined_by(statement), statement.partition(" = ")[2].strip().split(", ")
    is_constant = all(name.rpartition("__")[2].isupper() for name in names)
    if is_constant and len(names) == len(values) and all(map(_LITERAL.fullmatch, values)):
        return {name: f"({value})" for name, value in zip(names, values, strict=True)}
    return {}


def _branches(functions: list[re.Match[str]], first: int, slots: list[str]) -> str:
    """A binary search for the function of `_number`. These have the numbers from `first` on."""
    if half := len(functions) // 2:
        lower = _branches(functions[:half], first, slots)
        upper = _branches(functions[half:], first + half, slots)
        return f"if _number < {first + half} then {lower}else {upper}end\n"
    _, parameters, body = functions[0].groups()
    values = ", ".join(slots[: parameters.count(",") + 1])
    return f"local {parameters} = {values}\n{body}\n" if parameters else f"{body}\n"
