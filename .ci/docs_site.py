"""Write Zensical's input directory: docs/, the repository's other pages and the API reference.

zensical.toml also loads this file as a Griffe extension, for `SharedParameters`.
"""

import ast
import inspect
import posixpath
import re
import shutil
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import griffe

import calibrant
from calibrant.formatting.docstrings import fill_docstring

ROOT = Path(__file__).resolve().parents[1]
STAGING_DIRECTORY = ROOT / "build/docs"
SITE_PATHS = {  # repository path: site path, for the files outside docs/
    "README.md": "index.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "LICENSE": "LICENSE.txt",
    **{f"examples/{path.name}": f"examples/{path.name}.txt" for path in ROOT.glob("examples/*.py")},
}
# The first alternative consumes code spans and fenced blocks, which contain no links.
LINK_PATTERN = re.compile(
    r'(?s)(`+).*?\1|(?:(?<=\]\()|(?<=src=")|(?<=href="))(?![a-z]+:)(?P<target>[^)#"\s]+)'
)
# For classes that users don't construct: show inherited members, and omit the constructor.
INHERITED_OPTIONS = "\n    options: {inherited_members: true, merge_init_into_class: false}"


def stage_site():
    """Replace the contents of `STAGING_DIRECTORY` with the site's source files."""
    shutil.rmtree(STAGING_DIRECTORY, ignore_errors=True)
    shutil.copytree(ROOT / "docs", STAGING_DIRECTORY)
    docs_pages = [path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md")]
    files = generate_api_pages()
    for path in [*SITE_PATHS, *docs_pages]:
        text = (ROOT / path).read_text("utf-8")
        files[get_site_path(path)] = rewrite_links(text, path) if path.endswith(".md") else text
    for site_path, text in files.items():
        (STAGING_DIRECTORY / site_path).parent.mkdir(exist_ok=True)
        (STAGING_DIRECTORY / site_path).write_text(text, "utf-8")


def get_site_path(repository_path):
    return SITE_PATHS.get(repository_path, repository_path.removeprefix("docs/"))


def rewrite_links(markdown, repository_path):
    """Convert the links of the page at `repository_path` from repository paths to site paths."""

    def rewrite_target(match):
        if not match["target"]:
            return match[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(repository_path), match[0]))
        site_directory = posixpath.dirname(get_site_path(repository_path))
        return posixpath.relpath(get_site_path(target), site_directory or ".")

    return LINK_PATTERN.sub(rewrite_target, markdown)


def find_errors():
    """Yield the errors that Zensical doesn't detect, in `nav` and in link targets."""
    config = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))
    nav_pages = set(flatten_nav(config["project"]["nav"]))
    pages = {p.relative_to(STAGING_DIRECTORY).as_posix() for p in STAGING_DIRECTORY.rglob("*.md")}
    for page in sorted(pages - nav_pages):
        yield f"zensical.toml: nav has no entry for the page {page!r}"
    for page in sorted(nav_pages - pages):
        yield f"zensical.toml: the nav entry {page!r} does not exist"
    for page in sorted(pages):
        page_path = STAGING_DIRECTORY / page
        matches = LINK_PATTERN.findall(page_path.read_text("utf-8"))
        for target in (target for _, target in matches if target):
            path = (page_path.parent / target).resolve()
            # Zensical checks that a linked page exists, but not that its path stays in the site.
            if not path.is_relative_to(STAGING_DIRECTORY):
                yield f"{page}: the link target {target!r} is outside the site"
            elif path.suffix != ".md" and not path.is_file():
                yield f"{page}: the link target {target!r} is not a file in the site"


def flatten_nav(entry):
    """Yield every page path in a `nav` entry: a path, a list of entries or a titled entry."""
    if isinstance(entry, str):
        yield entry
    else:
        for child in entry.values() if isinstance(entry, dict) else entry:
            yield from flatten_nav(child)


def generate_api_pages():
    """Return the Markdown of each API page by site path. `__all__` supplies the public names."""
    objects = {name: getattr(calibrant, name) for name in calibrant.__all__}
    paths = {
        name: f"{value.__module__}.{name}"
        for name, value in objects.items()
        if not inspect.ismodule(value)
    }
    base_class = paths.pop("Calibrator")
    calibrators = [paths.pop(name) for name in list(paths) if hasattr(objects[name], "fit")]
    functions = [paths.pop(name) for name in list(paths) if inspect.isfunction(objects[name])]
    functions.insert(0, paths.pop("TimeToEvent"))
    pages = {
        "calibrators": format_api_page(
            "Calibrators",
            "Import these from `calibrant`. All but `CalibratedClassifier` have the methods of "
            "`Calibrator`. [Methods](../methods.md) says when to use which.",
            [base_class + INHERITED_OPTIONS, *calibrators],
        ),
        "functions": format_api_page("Functions", "Import these from `calibrant`.", functions),
        "results": format_api_page(
            "Results",
            "What the functions return.",
            [path + INHERITED_OPTIONS for path in paths.values()],
        ),
    }
    for name in ["metrics", "plot", "runtime", "torch"]:
        # Parsed instead of imported, so that the site builds without torch.
        module = ast.parse((ROOT / "src/calibrant" / name / "__init__.py").read_text("utf-8"))
        (exports,) = (node.value for node in module.body if ast.unparse(node).startswith("__all__"))
        members = [f"calibrant.{name}.{member}" for member in ast.literal_eval(exports)]
        pages[name] = format_api_page(f"calibrant.{name}", ast.get_docstring(module), members)
    pages["torch"] += "\n\n::: calibrant.torch.huggingface.CalibratedModel"
    return {f"api/{name}.md": text for name, text in pages.items()}


def format_api_page(title, introduction, object_paths):
    """Return a Markdown page with a mkdocstrings directive for each of `object_paths`."""
    return "\n\n".join([f"# {title}", introduction, *(f"::: {path}" for path in object_paths)])


class SharedParameters(griffe.Extension):
    """Expand placeholders such as ``{scale}`` in docstrings, as `fill_docstring` does."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = fill_docstring(SimpleNamespace(__doc__=obj.docstring.value)).__doc__
            # Griffe would report the first of {"a", "b"} as the default, whatever the signature.
            obj.docstring.value = re.sub(r"(?m)^(\S.* : )\{(.+?)\}", r"\1one of \2", text)


if __name__ == "__main__":
    stage_site()
    if errors := list(find_errors()):
        sys.exit("\n".join(errors))
