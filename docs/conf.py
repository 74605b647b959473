import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))

project = "devtest"
html_theme = "alabaster"
extensions = ["directives", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
autodoc_typehints = "none"
autodoc_member_order = "bysource"
add_module_names = False
napoleon_use_ivar = True
