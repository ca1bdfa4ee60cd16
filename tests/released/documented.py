"""Cuts a description from surface.py down to the names that a release's user docs show. Only those are promised."""

import re

_FOR_CONTRIBUTORS = {
    f"{page}.md"
    for page in (
        "architecture",
        "design",
        "development",
        "extending",
        "glossary",
        "kernels",
        "performance",
        "speculation",
    )
}


def _names(text):
    """Returns the words and flags in code blocks and between backticks."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    return {*re.findall(r"--[\w-]+", code), *re.findall(r"\w+", code)}


class Docs:
    def __init__(self, checkout):
        pages = [checkout / "README.md", *sorted((checkout / "docs").glob("*.md"))]
        self._text = "\n".join(page.read_text() for page in pages if page.name not in _FOR_CONTRIBUTORS)
        self._names = _names(self._text)

    def commands(self, commands):
        return {
            command: {name: self._flag(flag) for name, flag in flags.items() if self._shows_flag(name)}
            for command, flags in commands.items()
        }

    def python_api(self, api):
        """The methods for `with` stay, since the examples use it."""
        return {
            owner: {name: entry for name, entry in members.items() if name in self._names}
            for owner, members in api.items()
            if owner.rpartition(".")[2] in self._names | {"__enter__", "__exit__"}
        }

    def routes(self, routes):
        return {
            name: route | {"fields": [field for field in route.get("fields", ()) if self._shows_field(name, field)]}
            for name, route in routes.items()
        }

    def metrics(self, metrics):
        kept = {}
        for name, metric in metrics.items():
            if shown := re.findall(rf"`{name.removeprefix('spectre_')}(?:_total)?(?:{{(.*?)}})?`", self._text):
                labels = ",".join(shown).split(",")
                kept[name] = metric | {"labels": [each for each in metric["labels"] if each.split("=")[0] in labels]}
        return kept

    def _shows_flag(self, name):
        return name in self._names or name.startswith("argument")

    def _flag(self, flag):
        if "choices" not in flag:
            return flag
        return flag | {"choices": [each for each in flag["choices"] if each in self._names]}

    def _shows_field(self, name, field):
        method, path, *_ = name.split()
        keys = re.findall(r"\w+", field)
        if path.startswith("/v1/"):  # OpenAI and Anthropic document what lies above the field.
            return keys[-1] in self._names
        if method != "GET" or keys[0] == "error":
            return self._names.issuperset(keys)
        if path.endswith("server_info") and f"--{field.replace('_', '-')}" in self._names:
            return True
        # These answers hold internal state too, so a name counts only in the route's own row.
        (row,) = re.findall(rf"^\| `GET [^|]*{re.escape(path.partition('?')[0])}\b.*", self._text, re.MULTILINE)
        return _names(row.split("|")[2]).issuperset(keys)
