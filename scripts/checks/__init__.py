"""Checks that need more than Rust: generators, a browser, validators and Docker."""
