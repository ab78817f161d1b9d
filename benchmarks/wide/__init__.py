"""Every public call, timed beside a plain version of the same job."""
