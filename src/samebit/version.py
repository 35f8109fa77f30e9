"""The package's version, and the revision that is stamped on replies."""

import time

__version__ = "0.1.0"
IMPORTED_NS = time.time_ns()  # files that an upgrade writes later are not the code that runs

# Stamped on every reply. It rises when a correction to prompts, grammars or parsing changes what
# a request produces under an unchanged fingerprint. A record without it is of revision 0.
REVISION = 1
