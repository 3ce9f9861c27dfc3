"""Build the manual with: sphinx-build --fail-on-warning docs build/manual"""

import click
from docutils import nodes
from sphinx.util.docutils import SphinxDirective

import dask_drmaa
from dask_drmaa.cli import group

project = "dask_drmaa"
release = dask_drmaa.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give the types in words
toc_object_entries_show_parents = "hide"
napoleon_use_ivar = True
html_theme = "sphinx_book_theme"
html_theme_options = {"navbar_persistent": []}  # the sidebar has a search field already
html_title = f"{project} {release}"
html_show_copyright = False


class CommandHelp(SphinxDirective):
    """Shows the ``--help`` of each command, in a section of its own."""

    def run(self):
        sections = []
        for name, command in group.commands.items():
            title = f"dask-drmaa {name}" if group.is_named_command(name) else "dask-drmaa"
            text = command.get_help(click.Context(command, info_name=title, terminal_width=76))
            section = nodes.section(ids=[nodes.make_id(title)])
            section += [nodes.title(text=title), nodes.literal_block(text=text, language="text")]
            sections.append(section)
        return sections


def setup(app):
    app.add_directive("command-help", CommandHelp)
