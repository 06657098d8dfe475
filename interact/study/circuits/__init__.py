"""Attribution of terms to components, the trace and its edges."""
