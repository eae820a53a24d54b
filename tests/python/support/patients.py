"""The fixture that used this module is `start_inspected`."""
