project = "devtest"
html_theme = "alabaster"
