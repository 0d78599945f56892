"""The part of MS-AMP's package that we supply."""
