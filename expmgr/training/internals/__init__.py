"""Every use of Lightning's private names, and of DDP's. pyproject.toml pins the series that CI tests this against."""
