"""These small parts serve every layer. They import no other layer but the native module."""
