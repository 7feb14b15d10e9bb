"""The forms of the shop and of its back office."""

from typing import Any
from uuid import UUID, uuid4, uuid5

from django import forms
from django.db.models import F
from django.db.models.functions import Greatest

from project.models import Order, Product


class OrderForm(forms.ModelForm):
    quantity = forms.IntegerField(min_value=1, max_value=10, initial=1)
    token = forms.UUIDField(widget=forms.HiddenInput, initial=uuid4, required=False)

    class Meta:
        model = Order
        fields = ["product", "quantity", "email", "card"]
        labels = {"card": "Pay with"}

    def clean(self) -> None:
        """This check is a courtesy. The checkout's reservation decides who gets the last one."""
        product, quantity = self.cleaned_data.get("product"), self.cleaned_data.get("quantity")
        if product and quantity and quantity > product.stock:
            left = f"Only {product.stock} left." if product.stock else "This has just sold out."
            self.add_error("quantity", left)

    def submission(self) -> UUID:
        """Identifies this copy of the form with these values, so a double click is one order."""
        values = [self[name].data for name in self.Meta.fields]
        return uuid5(self.cleaned_data.get("token") or uuid4(), ascii(values))


class DecisionForm(forms.Form):
    """What a manager answers in the inbox."""

    approved = forms.TypedChoiceField(
        label="Your decision",
        choices=[("yes", "Approve"), ("no", "Reject")],
        coerce=lambda choice: choice == "yes",
        widget=forms.RadioSelect,
    )


class ProgressForm(forms.Form):
    offset = forms.IntegerField(min_value=0, max_value=2**31 - 1, required=False)


class ProductForm(forms.ModelForm):
    """Orders change the stock while this form is open, so it saves only the difference."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance.pk and "stock" in self.fields:
            self.fields["stock"].show_hidden_initial = True
            self.fields["stock"].help_text = "What is sold while you edit is taken off."

    def clean(self) -> None:
        if self.instance.pk and "stock" in self.cleaned_data:
            shown = self.data.get(self["stock"].html_initial_name, self.initial["stock"])
            self.added_stock = self.cleaned_data["stock"] - self.fields["stock"].clean(shown)

    def save(self, commit: bool = True) -> Product:
        if self.instance.pk:
            self.instance.stock = Greatest(F("stock") + self.added_stock, 0)
        product: Product = super().save(commit)
        return product
