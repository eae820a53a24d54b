"""Where this package's files are, so that its frames can be told from the user's."""

import os

#: It ends with a separator.
PACKAGE_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "")
