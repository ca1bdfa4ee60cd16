"""The drafter's side: it takes targets' draft requests, holds their contexts and grows draft trees."""
