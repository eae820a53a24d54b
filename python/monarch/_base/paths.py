"""This module says where the package's files are, to tell its frames from the user's."""

import os

#: It ends with a separator.
PACKAGE_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "")
