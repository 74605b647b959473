"""Moving source files from torch's framework to devtest. It reads text, and never imports torch.

``usage`` finds what a file takes from the framework, ``rules`` say which of it has to stay, and
``rewriting`` moves the rest.
"""
