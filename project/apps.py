from django.apps import AppConfig


class ShopConfig(AppConfig):
    name = "project"
    label = "shop"
    verbose_name = "Shop"
