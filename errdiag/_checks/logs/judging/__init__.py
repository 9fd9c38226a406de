"""Weighs the incidents of all a job's logs, and picks the root cause."""
