"""Living on a Mac for weeks: launchd, the log, sleep, and folders that macOS guards."""
