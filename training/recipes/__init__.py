"""How each kind of drafter is initialised, trained, evaluated and exported."""
