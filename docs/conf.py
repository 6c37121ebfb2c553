"""Configures the site that `make docs` builds.

Sphinx's source folder is the whole checkout, so that a relative link between the README, a page and
a notebook works both there and on the site. `toc.yml` puts the pages in order.
"""

project = html_title = "vmapnets"
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "sphinx_external_toc",
]
external_toc_path = "docs/toc.yml"
include_patterns = ["*.md", "docs/**", "notebooks/*.ipynb"]
exclude_patterns = [".*", "build"]

myst_heading_anchors = 3
nb_execution_mode = "off"  # `make notebooks` runs them, and the site shows their stored outputs.

default_role = "py:obj"  # In a docstring, a public name in backticks becomes a link.
add_module_names = False
autodoc_typehints = "none"  # The aliases would unfold into long unions. The docstrings say more.
maximum_signature_line_length = 90
napoleon_use_ivar = True
napoleon_use_param = napoleon_attr_annotations = False
toc_object_entries_show_parents = "hide"

smartquotes_action = "D"  # Only dashes change, since quoted values are there to be copied.
html_theme = "furo"
html_static_path = html_css_files = ["site.css"]
html_copy_source = html_show_copyright = False
