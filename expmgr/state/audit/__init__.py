"""The state in plain attributes, which no list of known kinds covers: found by walking, restored, and compared."""

from expmgr.state.audit.auditor import Auditor, Difference, Findings
from expmgr.state.audit.walk import Rules

__all__ = ["Auditor", "Difference", "Findings", "Rules"]
