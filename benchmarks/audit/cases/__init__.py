"""The audited calls. Each module here registers some with `@case`."""
