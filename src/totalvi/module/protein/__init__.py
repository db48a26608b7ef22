"""The protein decoder and likelihood."""
