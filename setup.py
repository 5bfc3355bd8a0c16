"""All else is in pyproject.toml."""

from setuptools import Distribution, setup


class WithData(Distribution):
    has_data = Distribution.has_data_files  # an editable install asks by this name, and else leaves out the .pth file


setup(distclass=WithData)
