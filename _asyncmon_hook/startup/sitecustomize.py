"""Python imports this as it starts, since `asyncmon run` has put its folder first on the path.

Any Python may, so it keeps to what all versions understand.
"""

import os
import sys

_folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _folder]
_itself = sys.modules.pop("sitecustomize")  # Python 2 would clear its globals, were it dropped

try:
    # The one that this file hides. If there is none, Python ignores the error as it always does.
    import sitecustomize  # noqa: F401
finally:
    if sys.version_info >= (3, 11):  # noqa: UP036
        try:
            import _asyncmon_hook
        except ImportError:  # this Python has no asyncmon
            pass
        else:
            _asyncmon_hook.start()
