from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="devtest",
    version="0.1.0",
    description="Device-generic tests for PyTorch code, with exact verdicts",
    long_description=Path(__file__).with_name("README.rst").read_text(encoding="utf-8"),
    long_description_content_type="text/x-rst",
    packages=find_packages(include=["devtest", "devtest.*"]),
    package_data={"devtest": ["py.typed", "__init__.pyi", "*/*.html"]},
    python_requires=">=3.11",
    entry_points={
        "console_scripts": ["devtest = devtest.cli:main"],
        "pytest11": ["devtest = devtest.pytest_plugin"],
    },
    install_requires=[
        "expecttest>=0.3",
        "filelock>=3.12",
        "jinja2>=3.1",
        "lazy_loader>=0.4",
        "numpy>=2",
        "psutil>=5.9",
        "PyYAML>=6.0.1",
        "rich>=13",
        "scipy>=1.13",
        "tomli>=2.2",
        "torch>=2.11",
    ],
    extras_require={"triton": ["triton>=3.6"]},
    classifiers=[
        "Intended Audience :: Developers",
        "Programming Language :: Python :: 3",
        "Topic :: Software Development :: Testing",
        "Typing :: Typed",
    ],
)
