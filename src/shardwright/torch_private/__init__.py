"""Every use of a private torch name, so that a new release can only break this package."""
